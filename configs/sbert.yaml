# Multiple-negatives ranking on sentence pairs, with hard negatives if the table has them.
recipe: simcse
data: {name: sentence-pairs, min_score: 4, max_tokens: 128}
train: {epochs: 2}
