extends: [_taxoscope, _aircraft_ssb]
description: Taxoscope's own method on FGVC-Aircraft, with the Semantic Shift Benchmark's known classes
