"""Where a task sleeps until there is news."""

import trio


class Waiters(list[trio.lowlevel.Task]):
    """The tasks that are asleep. A `ParkingLot` would do, but its fairness takes four more calls
    at each wake-up, and a reader is woken for every chunk."""

    __slots__ = ()

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> None:
        self.append(task := trio.lowlevel.current_task())

        def abort(_: object) -> trio.lowlevel.Abort:
            self.remove(task)
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)

    @trio.lowlevel.enable_ki_protection
    def wake(self) -> None:
        while self:
            trio.lowlevel.reschedule(self.pop())
