recipe: fashion
method: {name: simclr}
