extends: [_taxoscope, _herbarium19]
description: Taxoscope's own method on Herbarium 2019, under the GCD protocol
