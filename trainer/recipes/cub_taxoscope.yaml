extends: [_taxoscope, _cub]
description: Taxoscope's own method on CUB-200-2011, with the Semantic Shift Benchmark's known classes
