from ray import NODES


def available_resources_per_node():
    return {name: node["resources"] | node["free_resources"] for name, node in NODES.items()}
