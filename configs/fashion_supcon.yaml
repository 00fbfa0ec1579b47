# SupCon within the batch. For a labelled queue, add negatives.strategy=all.
recipe: fashion
method: {name: supcon, temperature: 0.1}
negatives: {strategy: batch}
augment: {crop: 0.8}
