"""Reinforcement learning: rollouts, their rewards and advantages, and environments."""
