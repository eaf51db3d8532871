"""Reinforcement learning: environments, replay buffers, returns and search."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import Program, integers, normal
from benchmarks.programs.packages import random_keys


def flashbax_priorities():
    from flashbax.buffers import sum_tree

    tree = sum_tree.init(100_000)

    def prioritise(slots, priorities):
        return lax.scan(lambda t, s: (sum_tree.set_batch_scan(t, *s), None), tree, (slots, priorities))[
            0
        ].nodes

    return Program(
        lambda p, slots: prioritise(slots, p), (jnp.abs(normal(4, 32)), integers(0, 100_000, 4, 32))
    )


def flashbax_replay():
    import flashbax

    buffer = flashbax.make_flat_buffer(20_000, 16, 32, add_batch_size=16)

    def fill(state, steps):
        return lax.scan(lambda state, step: (buffer.add(state, step), None), state, steps)[0]

    return Program(fill, (buffer.init(jnp.zeros(64)), normal(200, 16, 64)))


def gymnax_breakout():
    import gymnax

    game, params = gymnax.make("Breakout-MinAtar")
    _, states = jax.jit(jax.vmap(game.reset, (0, None)))(random_keys(512), params)
    return Program(
        jax.vmap(lambda *a: game.step(*a, params)), (random_keys(512), states, integers(0, 3, 512))
    )


def gymnax_rollout():
    import gymnax

    game, params = gymnax.make("Breakout-MinAtar")

    def play(state, keys, actions):
        def step(state, move):
            observation, state, reward, *_ = game.step(move[0], state, move[1], params)
            return state, (observation, reward)

        return lax.scan(step, state, (keys, actions))[1]

    return Program(play, (game.reset(random_keys(1)[0], params)[1], random_keys(500), integers(0, 3, 500)))


def jaxued_maze():
    from jaxued.environments import maze

    game, levels = maze.Maze(), jax.vmap(maze.make_level_generator(13, 13, 25))(random_keys(256))

    def play(key, level, actions):
        def step(state, action):
            observation, state, reward, *_ = game.step(key, state, action, game.default_params)
            return state, (observation, reward)

        return lax.scan(step, game.reset_to_level(key, level, game.default_params)[1], actions)[1]

    return Program(jax.vmap(play), (random_keys(256), levels, integers(0, 3, 256, 64)))


def _jumanji(name, games):
    import jumanji

    game = jumanji.make(name)
    states, _ = jax.jit(jax.vmap(game.reset))(random_keys(games))
    action = game.action_spec.generate_value()
    return Program(jax.vmap(game.step), (states, jnp.broadcast_to(action, (games, *action.shape))))


def jumanji_rubiks_cube():
    return _jumanji("RubiksCube-partly-scrambled-v0", 256)


def jumanji_2048():
    return _jumanji("Game2048-v1", 256)


def jumanji_spanning_tree():
    return _jumanji("MMST-v0", 256)


def mctx_search():
    import mctx

    def model(weights, key, action, state):
        state = jnp.tanh(state @ weights + action[:, None])
        value = state.mean(-1)
        return mctx.RecurrentFnOutput(
            reward=value, discount=jnp.ones_like(value), prior_logits=state[:, :16], value=value
        ), state

    def search(weights, state):
        root = mctx.RootFnOutput(prior_logits=state[:, :16], value=state.mean(-1), embedding=state)
        return mctx.muzero_policy(weights, random_keys(1)[0], root, model, num_simulations=64).action_weights

    return Program(search, (normal(32, 32) / 6, normal(32, 32)))


def _pgx(name, games):
    import pgx

    game = pgx.make(name)
    states = jax.jit(jax.vmap(game.init))(random_keys(games))
    return Program(jax.vmap(game.step), (states, states.legal_action_mask.argmax(-1), random_keys(games)))


def pgx_go():
    return _pgx("go_9x9", 256)


def pgx_space_invaders():
    return _pgx("minatar-space_invaders", 256)


def pgx_freeway():
    return _pgx("minatar-freeway", 256)


def pgx_rollout():
    import pgx

    game = pgx.make("connect_four")

    def play(key):
        def step(state, key):
            action = jax.random.categorical(key, jnp.where(state.legal_action_mask, 0.0, -jnp.inf))
            return game.step(state, action), state.observation

        return lax.scan(step, game.init(key), jax.random.split(key, 42))[1]

    return Program(jax.vmap(play), (random_keys(8),))


def rlax_vtrace():
    import rlax

    values, following, rewards = normal(3, 64, 500)
    return Program(
        jax.vmap(rlax.vtrace),
        (values, following, rewards, jnp.full((64, 500), 0.9), jnp.abs(normal(64, 500))),
    )


def xminigrid_door_key():
    import xminigrid

    game, params = xminigrid.make("MiniGrid-DoorKey-16x16")
    states = jax.jit(jax.vmap(game.reset, (None, 0)))(params, random_keys(512))
    return Program(jax.vmap(lambda *a: game.step(params, *a)), (states, integers(0, 6, 512)))


def rejax_replay():
    from gymnax.environments import spaces
    from rejax.buffers import Minibatch, ReplayBuffer

    empty = ReplayBuffer.empty(131_072, spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,)))
    seen, following = normal(2, 256, 64, 17)
    steps = Minibatch(
        obs=seen,
        action=normal(256, 64, 6),
        reward=normal(256, 64),
        done=normal(256, 64) > 2,
        next_obs=following,
    )

    def fill(buffer, steps):
        return lax.scan(lambda buffer, step: (buffer.extend(step), None), buffer, steps)[0]

    return Program(fill, (empty, steps))


def gymnasium_blackjack():
    from gymnasium.envs.tabular.blackjack import BlackjackFunctional

    game, keys = BlackjackFunctional(), random_keys(4096)
    states = jax.jit(jax.vmap(game.initial))(keys)
    return Program(jax.vmap(game.transition), (states, integers(0, 2, 4096), keys))


def mapox_find_return():
    import mapox

    game, _ = mapox.EnvironmentFactory().create_env(mapox.FindReturnConfig(num_agents=2), length=512)
    states, _ = jax.jit(jax.vmap(game.reset))(random_keys(512))
    return Program(jax.vmap(game.step), (states, integers(0, 4, 512, 2), random_keys(512)))


def ludax_hex():
    import ludax
    from ludax import games

    game = ludax.LudaxEnvironment(game_str=games.hex)
    states = jax.jit(jax.vmap(game.init))(random_keys(2048))
    return Program(jax.vmap(game.step), (states, integers(0, states.legal_action_mask.shape[1], 2048)))
