extends: [_taxoscope, _cars_ssb]
description: Taxoscope's own method on Stanford Cars, with the Semantic Shift Benchmark's known classes
