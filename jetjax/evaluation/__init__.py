"""jetjax as a model of lm-evaluation-harness. It needs the `eval` extra, and no torch."""

from jetjax.extras import require_extra

require_extra("eval", "lm_eval", "evaluation")

from jetjax.evaluation.model import JetjaxLM  # noqa: E402
from jetjax.evaluation.run import evaluate, table  # noqa: E402

__all__ = ["JetjaxLM", "evaluate", "table"]
