from types import SimpleNamespace


def NodeAffinitySchedulingStrategy(node_id, soft):
    return SimpleNamespace(node_id=node_id)
