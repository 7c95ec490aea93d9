"""Executors and agent services, as processes that a supervisor keeps running."""

import signal
import sys
import time

from tests.chaos.history import Journal, Question
from tests.chaos.workload import DEADLINE_SECONDS
from tests.servers import wait_for
from toolbus.local.process import Child, failure


class Program:
    def __init__(self, folder, arguments, env):
        self.folder, self._command, self._env = folder, [sys.executable, "-m", *arguments], env
        self.child = None
        self.errors = []
        folder.mkdir(parents=True)

    def start(self):
        """One that starts while Kafka or Redis is down gives up, and is started again."""

        def started():
            self.child = child = Child(self._command, self.folder, self._env)
            wait_for(lambda: "Ready" in child.output() or child.wait(0) is not None, "a process to start")
            if child.wait(0) is not None:
                child.close()
                raise failure(f"{self.folder.name} did not start", child)
            return True

        wait_for(started, f"{self.folder.name} to start", DEADLINE_SECONDS, ignoring=RuntimeError)

    def stop(self):
        self.child.send(signal.SIGTERM)
        if (status := self.child.wait(3 * DEADLINE_SECONDS)) != 0:
            self.errors.append(f"{self.folder.name} did not stop cleanly: status {status}")
        self.close()

    def kill(self):
        if (status := self.child.wait(0)) is not None:
            self.errors.append(f"{self.folder.name} had ended by itself: status {status}")
        self.close()

    def close(self):
        """Only the log of a process that became ready counts: one may fail to start during an outage."""
        child, self.child = self.child, None
        if child:
            child.close()
            logged = child.output().splitlines()
            complaints = [line for line in logged if '"level":"error"' in line or "Traceback" in line]
            self.errors += [f"{self.folder.name}: {line}" for line in complaints]


class Agent(Program):
    def __init__(self, folder, service, options, env):
        path = folder / "journal"
        super().__init__(folder, ["tests.chaos.agent", service, *map(str, (path, *options))], env)
        self._journal = Journal(path)
        self.questions = []
        self.open = {}

    def catch_up(self):
        for kind, name, *facts in self._journal.news():
            if kind == "asked":
                self.questions.append(self.open.setdefault(name, Question(*facts)))
            elif kind == "answered":
                q = self.open.pop(name)
                q.answered, q.call_id, q.code, q.effect, q.reason, q.value = facts

    def kill(self):
        super().kill()
        self.catch_up()
        for question in self.open.values():
            question.abandoned, question.answered = True, time.time()
        self.open.clear()

    def dismiss(self):
        self.close()
        self._journal.close()
