# CPL as released: 500 rows of the bank a step, among which the anchor's own old row is a positive.
recipe: fashion
method: {name: cpl, temperature: 0.1}
queue: {kind: bank, sample: 500, mask_same_id: false}
augment: {crop: 0.8}
