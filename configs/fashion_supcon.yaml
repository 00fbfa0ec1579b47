# SupCon within the batch. For a labelled queue, add negatives.strategy=all method.momentum=0.99.
recipe: fashion
method: {name: supcon, temperature: 0.1, momentum: 0}
negatives: {strategy: batch}
augment: {crop: 0.8}
