"""BYOL (Grill et al., 2020), the usual control with no negatives: each view predicts the other's momentum key.

The momentum is constant here, where the paper raises it to 1. Without BatchNorm in the head, watch the spread.

    moco train digits --plugin examples/byol.py method.name=byol model.head_norm=true
"""

import moco


@moco.register("method", "byol", predictor=True, capturable=True)
class BYOL(moco.Method):
    views = key_views = (0, 1)

    def __init__(self, encoder, contrast, key_encoder):
        super().__init__(encoder, contrast)
        self.key_encoder = key_encoder

    def forward(self, batch):
        loss = 0
        for view in (0, 1):
            predictions = self.encode(batch, view)  # (B, D), through the predictor
            targets = self.key_encoder(batch, 1 - view)  # (B, D), no predictor and no gradient
            loss = loss + (predictions - targets).square().sum(1).mean()  # 2 − 2 cosine
        return moco.Outcome(loss)

    def after_step(self, batch, outcome):
        self.key_encoder.momentum_update()
