extends: _taxoscope
description: Taxoscope's own method on iNaturalist 2021, with its tree. No run has validated its settings.
# The makers order the species by their ancestry, so the first half would hold no plant.
split: {known_classes: every_other}
method: {novel_bonus: 0.02}
train: {steps: 12000, batch_size: 1024, lr: 0.08}  # three passes over the unlabelled images
