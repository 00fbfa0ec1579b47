# CPL's loss and bucket: 500 rows a step, among which the anchor's own old row is a positive.
recipe: fewrel_supcon
method: {name: cpl}
queue: {sample: 500, mask_same_id: false}
