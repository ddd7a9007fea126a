"""Tiny PettingZoo games in which each seat's rewards and ends are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class _Spaces:
    metadata = {"name": "counter", "render_modes": ["rgb_array"]}
    render_mode = None
    observations, actions = spaces.Box(0, 1000, (3,)), spaces.Discrete(3)

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def render(self):
        return np.full((8, 8, 3), self.turn, np.uint8)

    def close(self):
        pass


class _Turns(_Spaces, AECEnv):
    def begin(self, agents=None):
        self.agents, self.turn = list(agents or self.possible_agents), 0
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        assert self.action_space(mover).contains(action), action
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.move(mover, int(action))
        self._accumulate_rewards()
        self._deads_step_first()


class Script(_Turns):
    """The seats move in the order of `script`, and a seat leaves after its last move.

    Turn n pays its mover n, and every other seat that is still there 100. A seat observes its own
    number, the turn and its last action. The seat "c" is truncated, and the others terminate. Only
    one action is illegal on a turn: its number modulo 3.
    """

    possible_agents = ["a", "b", "c"]

    def __init__(self, script="abcaabcb"):
        self.script = script

    def reset(self, seed=None, options=None):
        self.begin()
        self.last_actions = dict.fromkeys(self.agents, 0)
        self.select()

    def select(self):
        for agent in self.agents:
            if agent not in self.script[self.turn :] and (self.turn or agent in self.script):
                (self.truncations if agent == "c" else self.terminations)[agent] = True
            self.infos[agent] = {"action_mask": (np.arange(3) != self.turn % 3).astype(np.int8)}
        if self.turn < len(self.script):
            self.agent_selection = self.script[self.turn]

    def observe(self, agent):
        return np.float32(["abc".index(agent), self.turn, self.last_actions[agent]])

    def move(self, mover, action):
        assert action != self.turn % 3, "an illegal move was made"
        self.turn += 1
        self.last_actions[mover] = action
        self.rewards = {agent: self.turn if agent == mover else 100 for agent in self.agents}
        self.select()


class Dropouts(_Spaces, ParallelEnv):
    """Seat k leaves after 2k + 1 steps, each of which pays it k + 1."""

    possible_agents = [0, 1, 2]

    def reset(self, seed=None, options=None):
        self.agents, self.turn = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        return {agent: np.float32([agent, self.turn, 0]) for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.turn += 1
        seen, ends = self.observe(), {one: self.turn == 2 * one + 1 for one in self.agents}
        paid = {agent: agent + 1.0 for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return seen, paid, ends, dict.fromkeys(ends, False), {agent: {} for agent in ends}


class Shift(Dropouts):
    """All stay for 30 steps. Each `every`-th step pays its number."""

    def __init__(self, every=1):
        self.every = every

    def step(self, actions):
        self.turn += 1
        seen, ends = self.observe(), dict.fromkeys(self.agents, self.turn == 30)
        paid = dict.fromkeys(self.agents, self.turn * (self.turn % self.every == 0))
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return seen, paid, dict.fromkeys(ends, False), ends, {agent: {} for agent in ends}


class Duel(_Turns):
    """Each seat names a number, unseen by the other. `beats[x][y]` is what x wins against y."""

    possible_agents = ["left", "right"]
    beats = np.sign(np.subtract.outer(range(3), range(3)))

    def reset(self, seed=None, options=None):
        self.begin()

    def observe(self, agent):
        return np.float32([agent == "right", 0, 0])

    def move(self, mover, action):
        self.turn += 1
        if mover == "left":
            self.named, self.agent_selection = action, "right"
            return
        won = float(self.beats[self.named][action])
        self.rewards = {"left": won, "right": -won}
        self.terminations = dict.fromkeys(self.agents, True)


class RockPaperScissors(Duel):
    """A win with rock counts double, so the only safe play is rock 1/4, paper 1/2, scissors 1/4."""

    beats = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])


class Race(Duel):
    """After 200 turns, the last move says who gets 1. Together, both get 1 and lose it again."""

    def __init__(self, together=False):
        self.together = together

    def move(self, mover, action):
        self.turn += 1
        self.agent_selection = self.possible_agents[self.turn % 2]
        if self.together and self.turn in (100, 200):
            self.rewards = dict.fromkeys(self.agents, 1 if self.turn == 100 else -1)
        elif self.turn == 200:
            self.rewards = {"left": int(action == 0), "right": int(action != 0)}
        self.terminations = dict.fromkeys(self.agents, self.turn == 200)


class Doubles(_Turns):
    """Each seat names a number, and the pair with the higher sum wins."""

    possible_agents = ["north", "east", "south", "west"]

    def reset(self, seed=None, options=None):
        self.begin()
        self.lead = 0

    def observe(self, agent):
        return np.zeros(3, np.float32)

    def move(self, mover, action):
        self.lead += action * (-1) ** self.turn
        self.turn += 1
        self.agent_selection = self.possible_agents[self.turn % 4]
        if self.turn == 4:
            self.rewards = {
                one: np.sign(self.lead) * (-1) ** n for n, one in enumerate(self.agents)
            }
            self.terminations = dict.fromkeys(self.agents, True)


class Uneven(Duel):
    fewer = spaces.Discrete(2)

    def action_space(self, agent):
        return self.actions if agent == "left" else self.fewer


def highest(observation):
    return 2


def lowest(observation):
    return 0
