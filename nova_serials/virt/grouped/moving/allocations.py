"""What placement charges a server or its migration, in a journal's form."""

from typing import Any

from nova_serials import exceptions


def of(client: Any, context: Any, consumer: str) -> dict[str, Any]:
    return _resources(client.get_allocs_for_consumer(context, consumer))


def restore(
    client: Any, context: Any, instance: Any, consumer: str, wanted: Any
) -> None:
    """Charge the consumer just this, unless nothing is known."""
    found = client.get_allocs_for_consumer(context, consumer)
    if not wanted or _resources(found) == wanted:
        return
    payload = {
        'allocations': wanted,
        'project_id': instance.project_id,
        'user_id': instance.user_id,
        'consumer_generation': found.get('consumer_generation'),
    }
    if not client.put_allocations(context, consumer, payload):
        raise exceptions.Error(
            f'Placement has no room for the allocation of {consumer}; '
            'free some on its host'
        )


def _resources(consumer: Any) -> dict[str, Any]:
    return {
        provider: {'resources': allocation['resources']}
        for provider, allocation in consumer['allocations'].items()
    }
