"""mlx-lm."""

from qconvert._os import shell_command
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.mlx import FAMILIES, family_of
from qconvert.models.mlx_config import has_irregular_layers
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, keep
from qconvert.targets.runtimes.base import Deployment, Runtime


class MlxLm(Runtime):
    name, title = "mlx", "mlx-lm"
    layouts = ("mlx",)

    def check_source(self, deployment: Deployment) -> Refusal | None:
        if refusal := super().check_source(deployment):
            return refusal
        model = deployment.model
        if not family_of(model.config):
            return Refusal(
                f"qconvert does not know how mlx-lm stores the model type '{model.config.get('model_type')}'. With "
                f"--layout mlx and no --runtime, its tensors keep their names. It knows {', '.join(sorted(FAMILIES))}",
                fatal=False,
            )
        if has_irregular_layers(model):
            return Refusal("it gives every nth layer full attention, and the config has another pattern")
        return None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        family = family_of(deployment.model.config)
        if family and family.plain_router and entry.role == "router":
            return keep("mlx-lm cannot quantize this model's routers")
        if family and family.splits_kv_b_proj and entry.name.endswith(".kv_b_proj.weight"):
            return keep("mlx-lm splits kv_b_proj as it loads it, and would round it again")
        return None

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        return self.check_source(deployment) if deployment.has_config else None

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        return [shell_command(["mlx_lm.generate", "--model", path, "--prompt", "Hello"])]
