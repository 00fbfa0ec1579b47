# ConPL's loss, with prototypes from a bank.
recipe: fashion
method: {name: conpl}
queue: {kind: bank, sample: 4096}
augment: {crop: 0.8}
