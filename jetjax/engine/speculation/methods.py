"""Gives requests their speculators, and keeps an engine's count of how they fare."""

from collections import defaultdict

from jetjax.decoding.speculation import Lookahead, SelfVerify, name_of
from jetjax.engine.request import Request
from jetjax.engine.speculation.drafting import Drafting
from jetjax.engine.speculation.lookahead import LookingAhead
from jetjax.engine.speculation.self_verify import SelfVerifying
from jetjax.engine.speculation.speculator import Speculator, Tally
from jetjax.outputs import Acceptance


class Methods:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)

    def speculator_for(self, request: Request) -> Speculator | None:
        if (method := request.task.speculation) is None:
            return None
        tally = self._tallies[name_of(method)]
        if isinstance(method, Lookahead):
            return LookingAhead(request, tally, method)
        if isinstance(method, SelfVerify):
            return SelfVerifying(request, tally, method)
        return Drafting(request, tally, method, self._vocab_size)

    def acceptance(self) -> dict[str, Acceptance]:
        return {name: Acceptance(**vars(tally)) for name, tally in self._tallies.items()}
