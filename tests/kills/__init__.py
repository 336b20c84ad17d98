"""Mixed load on two gateways, while they, their store and their upstreams are killed at random.

Afterwards what the upstreams did, what the clients were told and what the store holds must agree.
"""
