"""Arrays of optional frameworks, which are imported only when a test needs them."""


def as_jax(x):
    import jax.numpy

    return jax.numpy.asarray(x)


def as_mlx(x):
    import mlx.core

    return mlx.core.array(x)
