"""DGC for any number of ranks in one process, from the formulas, in float64. Shares no code with Dgc."""

import math

import numpy as np
from numpy.linalg import norm

BETA1, BETA2, EPSILON = 0.9, 0.99, 1e-6


def clipped(grads, by, limit, norm_factor=1.0):
    if by is None:
        return grads
    if by == "value":
        return {name: np.clip(grad, -limit, limit) for name, grad in grads.items()}
    limit *= norm_factor
    total = math.sqrt(sum(norm(grad) ** 2 for grad in grads.values()))
    return {n: g * limit / max(limit, total if by == "global_norm" else norm(g)) for n, g in grads.items()}


class Reference:
    def __init__(self, weights, size, case):
        self.w = {name: weight.double().numpy().ravel().copy() for name, weight in weights.items()}
        self.size, self.case, self.updates = size, case, 0
        # u is the velocity or first moment, s the second moment, v the residual; one row for each rank.
        self.u, self.s, self.v = ({n: np.zeros((size, w.size)) for n, w in self.w.items()} for _ in range(3))
        self.t = dict.fromkeys(self.w, 0)

    def step(self, batches, lr):
        case = self.case
        local = [{n: g.double().numpy().ravel() for n, g in batch.items()} for batch in batches]
        since = self.updates - case.begin
        large = {name for name, w in self.w.items() if w.size >= case.min_numel and since >= 0}
        if large:
            # The global norm spans small tensors too; the other two ways clip those after averaging only.
            for grads in local:
                after = clipped(grads, case.clip, case.limit, math.sqrt(self.size))
                grads.update({n: g for n, g in after.items() if n in large or case.clip == "global_norm"})
        used = [name for name in self.w if any(name in grads for grads in local)]
        rows = {n: np.stack([grads.get(n, 0 * self.w[n]) for grads in local]) for n in used}
        dense = clipped({n: rows[n].mean(0) for n in used if n not in large}, case.clip, case.limit)
        for name in used:
            self.t[name] += 1
            if name in large:
                stair = min(len(case.sparsity) - 1, math.floor(since * len(case.sparsity) / case.rampup))
                self._sparse(name, self._regularized(name, rows[name]), lr, case.sparsity[stair])
            else:
                self._dense(name, self._regularized(name, dense[name]), lr)
        self.updates += 1

    def _regularized(self, name, grad):
        coupled = self.case.decay if self.case.rule in ("sgd", "adam") else 0
        return grad + self.case.l1 * np.sign(self.w[name]) + coupled * self.w[name]

    def _denominator(self, name, grad):
        self.s[name][:] = BETA2 * self.s[name] + (1 - BETA2) * grad**2
        return np.sqrt(self.s[name] / (1 - BETA2 ** self.t[name])) + EPSILON

    def _decoupled(self, name):
        return self.case.decay * self.w[name] * (self.case.rule in ("adamw", "lamb") and self._kept(name))

    def _kept(self, name):
        return name not in self.case.excluded

    def _dense(self, name, grad, lr):
        case, u, w = self.case, self.u[name], self.w[name]
        if case.rule == "sgd":
            u[:] = case.momentum * u + grad
            w -= lr * (grad + case.momentum * u[0] if case.nesterov else u[0])
            return
        u[:] = BETA1 * u + (1 - BETA1) * grad
        r = u[0] / (1 - BETA1 ** self.t[name]) / self._denominator(name, grad)[0] + self._decoupled(name)
        w -= lr * r * (norm(w) / norm(r) if case.rule == "lamb" and self._kept(name) else 1)

    def _sparse(self, name, grads, lr, sparsity):
        case, u, v, w = self.case, self.u[name], self.v[name], self.w[name]
        if case.rule != "sgd":
            directions = grads / self._denominator(name, grads)
            for r in directions:
                if case.rule == "lamb" and self._kept(name) and norm(r) > 0:
                    r *= norm(w) / (math.sqrt((1 - BETA1) / (1 + BETA1)) * norm(r))
            v += directions
        elif case.nesterov:
            u[:] = case.momentum * (u + grads)
            v += u + grads
        else:
            u[:] = case.momentum * u + grads
            v += u
        sent = np.zeros_like(w)
        for rank in range(self.size):
            top = np.argsort(-np.abs(v[rank]))[: max(1, round(w.size * (1 - sparsity)))]
            sent[top] += v[rank, top]
            v[rank, top] = u[rank, top] = 0
        w -= lr * (sent / self.size + self._decoupled(name))
