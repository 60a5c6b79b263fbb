"""Which requests may start, and whose step comes next."""

from collections.abc import Sequence

from .ticket import Ticket

_IMAGE_SHARE = 0.9  # of the memory, so that a chat finds room beside a full batch of images


def admit(waiting: Sequence[Ticket], running: Sequence[Ticket], batch: int, room: int) -> list[Ticket]:
    """Those of `waiting` that start now. Texts and images each start in order, up to `batch` of each.

    One kind passes a request of the other only while that waits for its own kind anyway, so none waits for ever.
    """
    started = list(running)
    blocked: set[bool] = set()
    for ticket in waiting:
        if ticket.makes_images in blocked:
            continue
        same_kind = [other for other in started if other.makes_images == ticket.makes_images]
        limit = room * _IMAGE_SHARE if ticket.makes_images and same_kind else room
        needed = ticket.activation_bytes + sum(other.activation_bytes for other in started)
        if not started or (len(same_kind) < batch and needed <= limit):
            started.append(ticket)
        elif same_kind:
            blocked.add(ticket.makes_images)
        else:
            break
    return started[len(running) :]


class TimeShare:
    """Gives text and denoising half of the time each.

    They cannot share a pass. If they simply alternated, a chat would get one token for each step of a large image.
    """

    def __init__(self) -> None:
        self._text_lead = 0.0  # in seconds
        self._is_contested = False
        self._chose_text = True

    def choose(self, running: Sequence[Ticket]) -> list[Ticket]:
        """Text wins a tie. That also lets a new image's prefill catch up, so that it shares the next step."""
        texts = [ticket for ticket in running if not ticket.is_denoising]
        images = [ticket for ticket in running if ticket.is_denoising]
        self._is_contested = bool(texts and images)
        if not self._is_contested:
            self._text_lead = 0.0
        self._chose_text = bool(texts) and self._text_lead <= 0
        return texts if self._chose_text else images

    def charge(self, seconds: float) -> None:
        """For the step that was last chosen."""
        if self._is_contested:
            self._text_lead += seconds if self._chose_text else -seconds
