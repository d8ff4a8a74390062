"""The peers, each given exactly the steps that it needs to come within `TOL` posterior σ."""

import functools
import logging
import time

import jax
import jax.numpy as jnp
import nifty.re as jft
import numpy as np
from timing import time_calls, time_single_call

TOL = 0.01
jft.logger.setLevel(logging.CRITICAL)


def iterate_cg(apply, b, precondition=lambda r: r, max_steps=40_000):
    """Yield each CG step's solution and residual, and the squared error that it removed."""

    @jax.jit
    def take_step(x, r, p, rz):
        z = precondition(r)
        rz_next = jnp.vdot(r, z)
        p = z + rz_next / rz * p
        q = apply(p)
        alpha = rz_next / jnp.vdot(p, q)
        return (x + alpha * p, r - alpha * q, p, rz_next), alpha * rz_next

    state = jnp.zeros_like(b), b, jnp.zeros_like(b), jnp.asarray(np.inf, b.dtype)
    for _ in range(max_steps):
        state, decrement = take_step(*state)
        yield *state[:2], float(decrement)
    raise RuntimeError(f"CG did not converge within max_steps={max_steps}.")


def solve_to_convergence(*problem):
    """Return a reference solution for `A >= 1`, and the number of CG steps that reach `TOL`.

    The squared error after a step is the sum of the decrements of all later steps (Hestenes and Stiefel).
    """
    decrements = []
    for x, r, decrement in iterate_cg(*problem):
        decrements.append(decrement)
        if jnp.vdot(r, r) < (TOL / 10) ** 2:
            return x, int(np.sum(np.cumsum(decrements[::-1]) > TOL**2))


class Nifty:
    """NIFTy.re's Wiener filter for `data = response(hartley(amplitude * xi)) + noise`."""

    def __init__(self, amplitude, response, data, std):
        self.shape = amplitude.shape
        self.field = lambda xi: jft.correlated_field.hartley(amplitude * xi)
        self.model = jft.Model(
            lambda xi: response(self.field(xi)), domain=jft.ShapeWithDtype(self.shape), white_init=True
        )
        self.data, self.scale = jnp.nan_to_num(jnp.asarray(data)), jnp.asarray(1 / std)
        self.reference, self.steps, self.has_converged = None, 0, True

    def apply(self, v):
        return v + self.build_likelihood(self.data).metric(jnp.zeros(self.shape), v)

    @functools.cached_property
    def rhs(self):
        return -jax.grad(self.build_likelihood(self.data))(jnp.zeros(self.shape))

    def solve_reference(self):
        self.reference, self.steps = solve_to_convergence(self.apply, self.rhs)
        return self

    def count_steps(self, reference, timeout):
        """Verify `reference` by its residual, then count the CG steps to it for at most `timeout` seconds."""
        assert jnp.linalg.norm(self.rhs - jax.jit(self.apply)(reference)) < TOL / 2
        self.reference, start = reference, None
        for x, r, _ in iterate_cg(self.apply, self.rhs):
            self.steps, start = self.steps + 1, start or time.perf_counter()
            self.has_converged = jnp.vdot(reference - x, r) <= TOL**2
            if self.has_converged or time.perf_counter() - start > timeout:
                return self

    def build_likelihood(self, data):
        return jft.Gaussian(data, lambda x: self.scale**2 * x, lambda x: self.scale * x).amend(self.model)

    def compute_error(self, latent):
        """Return `sqrt(e^H D^-1 e)` against the converged reference."""
        e = latent - self.reference
        return float(jnp.sqrt(jnp.vdot(e, self.apply(e))))

    def solve(self, steps, n_samples, data):
        def cg(apply, b, x0=None, **_):
            count = steps.pop(0) if len(steps) > 1 else steps[0]
            x, info = jft.static_cg(apply, b, x0, miniter=count, maxiter=count, absdelta=0.0)
            return x, None if x0 is None else info  # the mean's status would be tested outside jit

        options = {"key": jax.random.key(0), "n_samples": n_samples, "draw_linear_kwargs": {"cg": cg}}
        likelihood = self.build_likelihood(data)
        posterior = jft.wiener_filter_posterior(likelihood, residual_map="smap", **options)[0]
        return (
            posterior.pos,
            self.field(posterior.pos),
            jax.vmap(self.field)(posterior.samples) if n_samples else None,
        )

    def time_mean(self):
        (latent, *_), seconds = time_single_call(functools.partial(self.solve, [self.steps], 0), self.data)
        # Its CG resets the residual periodically, so it needs a few more steps, which are not timed.
        assert not self.has_converged or self.compute_error(latent) < 10 * TOL, self.compute_error(latent)
        return seconds

    def count_draw_steps(self):
        """Return the CG steps that one draw needs. Its solve starts at the prior draw."""
        keys, likelihood = jax.random.split(jax.random.key(1)), self.build_likelihood(self.data)
        prior = jax.random.normal(keys[0], self.shape)
        white = jax.random.normal(keys[1], self.data.shape, self.data.dtype)
        rhs = prior + likelihood.left_sqrt_metric(jnp.zeros(self.shape), white)
        return solve_to_convergence(self.apply, rhs - self.apply(prior))[1]

    def time_pair(self):
        """Time one antithetic pair without the mean."""
        return time_single_call(functools.partial(self.solve, [1, self.count_draw_steps()], 1), self.data)[1]


def time_fourier_pcg(amplitude, psf, data, std):
    """Time a jitted real-FFT PCG with a Fourier-diagonal preconditioner, from pixels to pixels."""
    shape, size = data.shape, data.size
    half_amplitude = jnp.asarray(amplitude[..., : shape[-1] // 2 + 1] * np.sqrt(size))
    # A real FFT stores one mode of each conjugate pair.
    multiplicity = jnp.where((np.arange(half_amplitude.shape[-1]) * 2) % shape[-1] == 0, 1.0, 2.0)

    def build_system(data, std, psf):
        weight = jnp.where(jnp.isnan(data), 0, 1 / std**2)
        root = half_amplitude if psf is None else half_amplitude * jnp.fft.rfftn(jnp.fft.ifftshift(psf))

        def apply(x):
            return x + root.conj() * jnp.fft.rfftn(weight * jnp.fft.irfftn(root * x, shape))

        b = root.conj() * jnp.fft.rfftn(weight * jnp.nan_to_num(data))
        return apply, b, 1 / (1 + weight.mean() * jnp.abs(root) ** 2)

    def compute_dot(a, b):
        return jnp.sum(multiplicity * (a.conj() * b).real)

    def solve(steps, *args):
        apply, b, diagonal = build_system(*args)

        def take_step(_, state):
            x, r, p, rz = state
            rz_next = compute_dot(r, diagonal * r)
            p = diagonal * r + rz_next / rz * p
            q = apply(p)
            alpha = rz_next / compute_dot(p, q)
            return x + alpha * p, r - alpha * q, p, rz_next

        return jnp.fft.irfftn(
            half_amplitude * jax.lax.fori_loop(0, steps, take_step, (0 * b, b, 0 * b, jnp.inf))[0], shape
        )

    args = jnp.asarray(data), jnp.asarray(std), None if psf is None else jnp.asarray(psf)
    apply, b, diagonal = build_system(*args)

    def convert_to_pixels(operator):
        return lambda x: jnp.fft.irfftn(operator(jnp.fft.rfftn(x)), shape)

    steps = solve_to_convergence(
        convert_to_pixels(apply), jnp.fft.irfftn(b, shape), convert_to_pixels(lambda r: diagonal * r)
    )[1]
    solve = jax.jit(solve, static_argnums=0)
    return time_calls(lambda: solve(steps, *args), repeats=20)[2], steps
