# A memory bank and no key encoder: each sample's positive is its own stored feature from the last epoch.
recipe: fashion
queue: {kind: bank, sample: 4096}
