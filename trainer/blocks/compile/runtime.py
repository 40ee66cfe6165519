"""Compiles the largest submodules that contain no other block's wrappers or hooks."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.blocks._common.wrapping import ForwardWrapper, wrappers_of
from trainer.blocks.compile import Compile, torch_internals
from trainer.blocks.compile.cpu_attention import AttentionBackwardInFp32
from trainer.blocks.compile.cuda_graphs import CudaGraphs, copy_outputs, uses_cuda_graphs
from trainer.blocks.compile.losses import CompiledLosses
from trainer.blocks.compile.updates import UpdateCompiler
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.errors import suggest
from trainer.chain.kernels import Formula
from trainer.chain.runtime import State

log = logging.getLogger("trainer")

# How many graphs a function may have, beyond those for the modules that share it. Then it runs uncompiled.
_SPARE_GRAPHS = 32
# The number of training batches that needed new graphs at which the run warns.
_WARN_AFTER_RECOMPILES = 8


class CompileRuntime(Runtime):
    """Wraps modules in ``torch.compile``, and counts the graphs to tell whether that has any effect."""

    def __init__(self, settings: Compile, site: Site) -> None:
        self.settings = settings
        self.site = site
        _check_settings(settings, site.device)
        graph_pass = (
            AttentionBackwardInFp32() if site.device.type == "cpu" and not torch_internals.has_amx() else None
        )
        self.backend = torch_internals.find_backend(settings.backend, settings.mode, graph_pass=graph_pass)
        self.cuda_graphs = CudaGraphs(settings, site) if uses_cuda_graphs(settings, site.device) else None
        self.wrappers: list[_Compiled] = []
        self.names: list[str] = []
        self.graphs = 0
        """How many graphs have been compiled."""
        self.calls = 0
        """How often they have run."""
        self.latest_calls = 0
        """How often they ran in the latest training batch."""
        self.recompiles = 0
        """How many training batches have needed new graphs."""
        self.depth = 0
        """How many compiled calls are running."""
        self.trained = False
        self.updated = False
        self.warned_of_eager = False
        # dynamo caches a function's graphs by backend object, and each access to a method makes a new one.
        self.compiler = self._compile_graph
        self.losses: CompiledLosses | None = None
        self.updates: UpdateCompiler | None = None
        self.other_graphs = 0
        """How many graphs have been compiled for the loss and the update."""
        self.logged_other_graphs = False
        self.only_the_model = False
        # This backend only records CUDA graphs, and they would copy each tensor of the update in and out.
        if settings.backend != "cudagraphs":
            self._cover_loss_and_update()

    def _cover_loss_and_update(self) -> None:
        settings, site = self.settings, self.site
        backend = torch_internals.find_backend(settings.backend, settings.mode, cuda_graphs=False)

        def counting(graph: Any, inputs: Any) -> Callable[..., Any]:
            self.other_graphs += 1
            return backend(graph, inputs)

        self.updates = UpdateCompiler(counting, site)
        site.kernels.compiler = self._run_formula
        # A pipeline finds the loss's mean by the place from which it is called.
        if not site.layout.staged:
            self.losses = CompiledLosses(counting, settings.dynamic, site)

    def _run_formula(self, formula: Formula, tensors: Sequence[Tensor], small: Sequence[Tensor]) -> Any:
        assert self.updates is not None
        # Under manual optimization the update runs inside the training step.
        with torch_internals.without_mode(self.losses):
            return self.updates(formula, tensors, small)

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if self.cuda_graphs:
            self.cuda_graphs.check_layers()
        root = self.site.module
        chosen: dict[nn.Module, None] = {}
        regions = dict(self._regions("", root))
        self.names = [name or type(root).__name__ for name in regions]
        for region in regions.values():
            chosen[region] = None
            if region not in self.site.layout.eager:
                # A task may call a method other than forward, and so reach only the submodules.
                chosen.update(dict.fromkeys(_submodules(region)))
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
        """Yields the outermost modules that can each be compiled as a whole, with their names."""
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
        is_wrapped = any(not wrapper.hides_from_compiler for wrapper in wrappers_of(module))
        return is_wrapped or module in self.site.layout.eager

    def _compile_graph(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        compiled = self.backend(graph, inputs)
        self.graphs += 1

        def run(*args: Any) -> Any:
            self.calls += 1
            return compiled(*args)

        return run

    def around_step(self, run: Callable[[], Any]) -> Any:
        graphs, calls = self.graphs, self.calls
        training = torch.is_grad_enabled()
        with self.losses if self.losses and training else nullcontext():
            output = self.cuda_graphs.run_step(run) if self.cuda_graphs else run()
        if not training:
            return output
        self.trained = True
        self.latest_calls = self.calls - calls
        if self.graphs > graphs:
            self.recompiles += 1
            if self.recompiles == _WARN_AFTER_RECOMPILES:
                self.site.say(
                    f"compile: {self.recompiles} batches have needed new graphs, as shapes or Python values "
                    f"keep changing. Pad to a few sizes, or set {self.settings.key('dynamic')}=true."
                )
        if self.updated and self.latest_calls == 0 and not self.warned_of_eager:
            self.warned_of_eager = True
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
        if not self.updated and self.site.world.rank == 0:
            log.info(
                f"compile: the first step compiled {self.graphs} graphs, and ran them {self.calls} times."
            )
        self.updated = True

    def end_step(self, step: Step, skipped: bool) -> None:
        if self.other_graphs and not skipped and not self.logged_other_graphs and self.site.world.rank == 0:
            self.logged_other_graphs = True
            log.info(f"compile: the loss and the update have {self.other_graphs} more graphs.")

    def state_dict(self) -> State:
        return {"only_the_model": self.only_the_model}

    def load_state_dict(self, state: State) -> None:
        # Version 0.1.0 compiled only the model, and its runs must continue with the same rounding.
        self.only_the_model = state.get("only_the_model", True)
        if self.only_the_model:
            self.losses = self.site.kernels.compiler = None
            self.backend = torch_internals.find_backend(self.settings.backend, self.settings.mode)

    def describe(self) -> str:
        names = self.names
        mode = f" ({self.settings.mode})" if self.settings.mode else ""
        shown = ", ".join(names) if len(names) <= 3 else f"{len(names)} modules, {names[0]} ... {names[-1]}"
        return f"{self.settings.backend}{mode} on {shown}"

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"compiled_calls": self.latest_calls}

    def close(self) -> None:
        for wrapper in self.wrappers:
            wrapper.remove()
        self.site.kernels.compiler = None
        if self.graphs or self.other_graphs:
            # Graphs that stayed would count against the next run's limit.
            torch.compiler.reset()


def _check_settings(settings: Compile, device: torch.device) -> None:
    backend, mode = settings.backend, settings.mode
    known = torch_internals.backend_names()
    if backend not in known:
        raise Refused(
            f"{settings.key('backend')}={backend}: unknown backend. {suggest(backend, known, 'Backends')}"
        )
    if mode is not None and backend != "inductor":
        raise Refused(f"{settings.key('mode')}={mode}: only the inductor backend has modes. Remove it.")
    if backend != "inductor":
        return
    if mode is not None and mode not in torch_internals.inductor_modes():
        hint = suggest(mode, torch_internals.inductor_modes(), "Modes")
        raise Refused(f"{settings.key('mode')}={mode}: unknown mode. {hint}")
    missing = torch_internals.missing_tool(device)
    if missing:
        raise Refused(f"{settings.key('backend')}=inductor needs {missing}, or remove compile.")


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _submodules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the children of ``module`` that have weights, looking through containers without a forward."""
    for child in module.children():
        if not _has_forward(child):
            yield from _submodules(child)
        elif next(child.parameters(), None) is not None and not isinstance(child, torch.jit.ScriptModule):
            yield child


class _Compiled(ForwardWrapper):
    """Calls the compiled forward. It is installed inside other blocks' wrappers, so that none is traced."""

    # Activation checkpointing searches a wrapper's __dict__ for state, in every call.
    __slots__ = ("compiled", "runtime")

    def __init__(self, module: nn.Module, runtime: CompileRuntime | None) -> None:
        super().__init__(module)
        self.runtime = runtime
        self.outer: ForwardWrapper | None = None
        while isinstance(self.previous, ForwardWrapper):
            self.outer = self.previous
            self.previous = self.outer.previous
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

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, None]]:
        # A copy of the model runs uncompiled.
        return vars(self), dict.fromkeys(self.__slots__)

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
            with (
                torch_internals.without_mode(runtime.losses),
                torch_internals.settings(_SPARE_GRAPHS + 4 * len(runtime.wrappers), runtime.site.device),
            ):
                output = self.compiled(*args, **kwargs)
                if runtime.losses:
                    runtime.losses.note_output(output)
            return copy_outputs(output) if runtime.cuda_graphs else output
        except Exception as error:
            if runtime.updated or not torch_internals.is_failure_to_compile(error):
                raise
            cause = torch_internals.cause_of(error)
            raise Refused(
                f"compile: {settings.backend} failed on {type(self.module).__name__}: {cause}. Try another "
                f"{settings.key('backend')}, or remove compile."
            ) from error
        finally:
            runtime.depth -= 1
