# WAVE++'s label-description loss. Every step encodes all descriptions, so a larger batch costs little more.
recipe: fewrel_supcon
method: {name: descriptions}
train: {batch_size: 96, lr: 2e-4}
queue: {kind: fifo}  # there is no store
