"""A ranker plug-in that predicts from the encoded features of its batch."""

import numpy as np
from scipy.special import expit

from localecb.rankers import ArraySpec, Ranker


class FeatureProduct(Ranker):
    """Learns the weight of the product of the context's first number and the item's."""

    name = "feature-product"
    update_input_count = 1

    def declare_state(self):
        return {"weight": ArraySpec("model", (1,))}

    def predict(self, state, batch):
        return expit(state["weight"] * self._multiply(state, batch)), np.zeros(len(batch))

    def compute_update_inputs(self, state, batch):
        residuals = batch.reward - self.predict(state, batch)[0]
        return (residuals * self._multiply(state, batch))[:, None]

    def update(self, scope, state, batch):
        state["weight"] += 0.005 * batch.update_inputs.sum()

    def _multiply(self, state, batch):
        return batch.context_features.numbers[:, 1] * batch.encode_items(state).numbers[:, 1]


def write_distribution(directory):
    """Write into `directory` the metadata that registers `FeatureProduct`."""
    (metadata := directory / "feature_product-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: feature-product\nVersion: 1\n")
    entry_point = f"{FeatureProduct.name} = {__name__}:{FeatureProduct.__name__}"
    (metadata / "entry_points.txt").write_text(f"[localecb.rankers]\n{entry_point}\n")
