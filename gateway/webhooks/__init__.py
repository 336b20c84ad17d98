"""Signed, retried deliveries to handlers. A receiver needs only `verify`."""

from gateway.webhooks.envelope import InvalidDelivery, TriggerEnvelope, verify

__all__ = ["InvalidDelivery", "TriggerEnvelope", "verify"]
