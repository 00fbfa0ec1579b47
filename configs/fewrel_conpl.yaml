# ConPL's loss, with prototypes from the bank.
recipe: fewrel_supcon
method: {name: conpl}
