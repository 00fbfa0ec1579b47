# CPL's loss: 500 rows of the bank a step, among which the anchor's own old row is a positive.
# CPL was made for slow fine-tuning. Trained from scratch at its temperature of 0.1 on an unrefreshed bank, features
# collapse, so this recipe is warmer and transports the bank.
recipe: fashion
method: {name: cpl, temperature: 0.5}
queue: {kind: bank, sample: 500, mask_same_id: false}
refresh: {policy: transport, budget: 64}
augment: {crop: 0.8}
