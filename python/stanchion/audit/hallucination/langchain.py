"""A guard for LangChain's agents. It needs the `langchain` package."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Literal

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage

from stanchion.audit.hallucination._guard import Check, Guard
from stanchion.audit.hallucination._replies import WITHHELD, verdict_of

__all__ = ["GuardMiddleware"]


class GuardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Checks each reply against the system prompt, the tools' results and the user's documents.

    The verdict is in the message's `response_metadata["stanchion"]`.

    Args:
        guard: By default one of the default tier.
        on_flag: With "block", a notice takes the place of a flagged reply.
    """

    def __init__(
        self, guard: Guard | None = None, *, on_flag: Literal["annotate", "block"] = "annotate"
    ) -> None:
        if on_flag not in ("annotate", "block"):
            raise ValueError(f"on_flag must be 'annotate' or 'block', got {on_flag!r}")
        self._guard, self._blocks = guard or Guard(), on_flag == "block"

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        response = handler(self._unstreamed(request))
        return self._judged(response, self._guard.check(_shown(request), response.result[0]))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        response = await handler(self._unstreamed(request))
        return self._judged(response, await self._guard.acheck(_shown(request), response.result[0]))

    def _unstreamed(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        """An agent that streams messages would show a reply before it is judged."""
        if not self._blocks:
            return request
        tags = [*(request.model.tags or []), "nostream"]
        return request.override(model=request.model.model_copy(update={"tags": tags}))

    def _judged(self, response: ModelResponse[Any], check: Check) -> ModelResponse[Any]:
        reply, *others = response.result
        if self._blocks and check.flagged:
            verdict = {"stanchion": verdict_of({0: check}, [0])}
            usage = getattr(reply, "usage_metadata", None)
            notice = AIMessage(
                WITHHELD, id=reply.id, response_metadata=verdict, usage_metadata=usage
            )
            return ModelResponse([notice])
        metadata = reply.response_metadata | {"stanchion": verdict_of({0: check})}
        annotated = reply.model_copy(update={"response_metadata": metadata})
        return replace(response, result=[annotated, *others])


def _shown(request: ModelRequest[Any]) -> list[Any]:
    return [*filter(None, [request.system_message]), *request.messages]
