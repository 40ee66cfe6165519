"""Compiles the largest parts of a model that hold nothing of another block's."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.blocks._common.wrapping import ForwardWrapper, wrappers_of
from trainer.blocks.compile import Compile, torch_internals
from trainer.blocks.compile.cuda_graphs import CudaGraphs, copy_outputs, uses_cuda_graphs
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.errors import suggest

log = logging.getLogger("trainer")

# Graphs for one function, beyond one for each module that shares it. After that it runs uncompiled.
_SPARE_GRAPHS = 32
# The number of training batches that needed new graphs at which the run says so.
_MANY_RECOMPILES = 8


class Compiling(Runtime):
    def __init__(self, settings: Compile, site: Site) -> None:
        self.settings, self.site = settings, site
        _check(settings, site.device)
        self.backend = torch_internals.find_backend(settings.backend, settings.mode)
        self.cuda_graphs = CudaGraphs(settings, site) if uses_cuda_graphs(settings, site.device) else None
        self.wrappers: list[_Compiled] = []
        self.names: list[str] = []
        self.graphs = self.calls = self.latest_calls = self.recompiles = self.depth = 0
        self.trained = self.updated = self.told_eager = False
        # One object, since dynamo keeps a function's graphs by backend.
        self.compiler = self._compile_graph

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if self.cuda_graphs:
            self.cuda_graphs.check_layers()
        root = self.site.module
        chosen: dict[nn.Module, None] = {}
        regions = dict(self._regions("", root))
        self.names = [name or type(root).__name__ for name in regions]
        for region in regions.values():
            # A task may call a method other than forward, and so reach only the parts.
            chosen |= dict.fromkeys(
                [region, *(_parts(region) if region not in self.site.layout.eager else ())]
            )
        if not chosen:
            raise Refused(
                "compile found no module with a forward method. Keep the model in one, or remove compile."
            )
        self.wrappers = [_Compiled(module, self).install() for module in chosen]
        if optimizers and self.settings.dynamic:
            self.site.say(
                f"With {self.settings.key('dynamic')}, kernels depend on a process's first shapes, "
                "so a resume may be exact only to rounding."
            )

    def _regions(self, name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is None:
            return
        inside = [part for part in module.modules() if part is not module]
        # The task's forward, if it has one, need not be what its steps call.
        if name and _has_forward(module) and not any(map(self._stays_eager, inside)):
            yield name, module
            return
        for child_name, child in module.named_children():
            yield from self._regions(f"{name}.{child_name}".lstrip("."), child)

    def _stays_eager(self, module: nn.Module) -> bool:
        return module in self.site.layout.eager or any(wrappers_of(module))

    def _compile_graph(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        compiled = self.backend(graph, inputs)
        self.graphs += 1

        def run(*args: Any) -> Any:
            self.calls += 1
            return compiled(*args)

        return run

    def around_step(self, run: Callable[[], Any]) -> Any:
        graphs, calls, training = self.graphs, self.calls, torch.is_grad_enabled()
        output = self.cuda_graphs.run_step(run) if self.cuda_graphs else run()
        if training:
            self.trained, self.latest_calls = True, self.calls - calls
        if training and self.graphs > graphs:
            self.recompiles += 1
            if self.recompiles == _MANY_RECOMPILES:
                self.site.say(
                    f"compile: {self.recompiles} batches have needed new graphs, as shapes or Python values "
                    f"keep changing. Pad to a few sizes, or set {self.settings.key('dynamic')}=true."
                )
        if training and self.updated and calls == self.calls and not self.told_eager:
            self.told_eager = True
            self.site.say(
                "compile: a batch ran without any graph, as happens once torch stops compiling. From "
                "here on a resume is exact only to rounding."
            )
        return output

    def before_update(self, step: Step) -> None:
        if self.trained and not self.calls:
            raise Refused(
                f"compile would have no effect: the first batch ran no graph in {', '.join(self.names[:3])}. "
                "Call a module's forward in the task and unset TORCHDYNAMO_DISABLE, or remove compile."
            )
        if not self.updated and self.site.ranks.rank == 0:
            log.info(
                f"compile: the first step compiled {self.graphs} graphs, and ran them {self.calls} times."
            )
        self.updated = True

    def describe(self) -> str:
        names, mode = self.names, f" ({self.settings.mode})" if self.settings.mode else ""
        shown = ", ".join(names) if len(names) <= 3 else f"{len(names)} modules, {names[0]} ... {names[-1]}"
        return f"{self.settings.backend}{mode} on {shown}"

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"compiled_calls": self.latest_calls}

    def close(self) -> None:
        for wrapper in self.wrappers:
            wrapper.remove()
        if self.graphs:
            # Graphs that stayed would count against the next run's limit.
            torch.compiler.reset()


def _check(settings: Compile, device: torch.device) -> None:
    backend, mode = settings.backend, settings.mode
    if backend not in (known := torch_internals.backend_names()):
        raise Refused(
            f"{settings.key('backend')}={backend}: unknown backend. {suggest(backend, known, 'Backends')}"
        )
    if mode is not None and backend != "inductor":
        raise Refused(f"{settings.key('mode')}={mode}: only the inductor backend has modes. Remove it.")
    if mode is not None and mode not in (known := torch_internals.inductor_modes()):
        raise Refused(f"{settings.key('mode')}={mode}: unknown mode. {suggest(mode, known, 'Modes')}")
    if backend == "inductor" and (missing := torch_internals.missing_tool(device)):
        raise Refused(f"{settings.key('backend')}=inductor needs {missing}, or remove compile.")


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not _has_forward(child):
            yield from _parts(child)
        elif next(child.parameters(), None) is not None and not isinstance(child, torch.jit.ScriptModule):
            yield child


class _Compiled(ForwardWrapper):
    """Goes beneath other blocks' wrappers, so that none of them is traced."""

    def __init__(self, module: nn.Module, runtime: Compiling | None) -> None:
        super().__init__(module)
        self.runtime = runtime
        self.outer: ForwardWrapper | None = None
        while isinstance(self.previous, ForwardWrapper):
            self.outer, self.previous = self.previous, self.previous.previous
        self.compiled: Callable[..., Any] | None = None

    def install(self) -> "_Compiled":
        if self.outer is None:
            return super().install()
        self.outer.previous = self
        return self

    def remove(self) -> None:
        if self.outer is None:
            super().remove()
        else:
            self.outer.previous = self.previous

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model runs uncompiled.
        return {**vars(self), "runtime": None, "compiled": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.previous is None:
            # torch 2.11 cannot trace the binding of a method.
            return type(self.module).forward(self.module, *args, **kwargs)
        if torch.compiler.is_compiling() or self.runtime is None or self.runtime.depth:
            return self.inner(*args, **kwargs)
        runtime, settings = self.runtime, self.runtime.settings
        if self.compiled is None:
            # torch's own choice, dynamic after the second shape, would make the bits depend on the history.
            self.compiled = torch.compile(self.inner, backend=runtime.compiler, dynamic=settings.dynamic)
        runtime.depth += 1
        try:
            with torch_internals.settings(_SPARE_GRAPHS + 4 * len(runtime.wrappers), runtime.site.device):
                output = self.compiled(*args, **kwargs)
            return copy_outputs(output) if runtime.cuda_graphs else output
        except Exception as error:
            if runtime.updated or not torch_internals.is_failure_to_compile(error):
                raise
            cause = " ".join(str(error).strip().splitlines()[:2])
            raise Refused(
                f"compile: {settings.backend} failed on {type(self.module).__name__}: {cause}. Try another "
                f"{settings.key('backend')}, or remove compile."
            ) from error
        finally:
            runtime.depth -= 1
