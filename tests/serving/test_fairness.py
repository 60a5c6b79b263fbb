import random

from diffusers_unified.engine.params import GenerationParams, Task
from diffusers_unified.serving.fairness import admit
from diffusers_unified.serving.ticket import Ticket


def ticket(task, size):
    return Ticket(GenerationParams(task=task, prompt=""), None, None, size)


def test_a_chat_passes_images_that_wait_for_a_place_or_for_memory():
    running = [ticket(Task.IMAGE, 45), ticket(Task.IMAGE, 45)]
    chat = ticket(Task.TEXT, 10)
    assert admit([ticket(Task.IMAGE, 0), chat], running, batch=2, room=100) == [chat]
    assert admit([ticket(Task.IMAGE, 10), chat], running, batch=8, room=100) == [chat]


def test_a_large_request_is_not_passed_for_ever_by_the_other_kind():
    assert admit([ticket(Task.IMAGE, 95), ticket(Task.TEXT, 1)], [ticket(Task.TEXT, 10)], batch=8, room=100) == []


def test_any_arrivals_stay_within_the_limits_and_start_in_order():
    for seed in range(50):
        chance = random.Random(seed)
        arrivals = [ticket(chance.choice(list(Task)), chance.choice([1, 5, 30, 60, 120])) for _ in range(40)]
        waiting, running, started = list(arrivals), [], []
        while waiting:
            joining = admit(waiting, running, batch=3, room=100)
            waiting = [other for other in waiting if other not in joining]
            running += joining
            started += joining
            assert len(running) == 1 or 0 < sum(other.activation_bytes for other in running) <= 100
            images = sum(other.makes_images for other in running)
            assert max(images, len(running) - images) <= 3
            running.pop(chance.randrange(len(running)))
        for kind in (True, False):
            numbers = [other.number for other in started if other.makes_images == kind]
            assert numbers == sorted(numbers)
