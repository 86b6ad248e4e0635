from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("token", "daemon_only")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    DAEMON_ONLY_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    daemon_only: bool
    def __init__(self, token: _Optional[bytes] = ..., daemon_only: bool = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("daemon", "cliques")
    DAEMON_FIELD_NUMBER: _ClassVar[int]
    CLIQUES_FIELD_NUMBER: _ClassVar[int]
    daemon: DaemonStatus
    cliques: _containers.RepeatedCompositeFieldContainer[CliqueStatus]
    def __init__(self, daemon: _Optional[_Union[DaemonStatus, _Mapping]] = ..., cliques: _Optional[_Iterable[_Union[CliqueStatus, _Mapping]]] = ...) -> None: ...

class DaemonStatus(_message.Message):
    __slots__ = ("pid", "protocol_version", "layout_version", "uptime_seconds", "problem", "max_open_files")
    PID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    MAX_OPEN_FILES_FIELD_NUMBER: _ClassVar[int]
    pid: int
    protocol_version: int
    layout_version: int
    uptime_seconds: float
    problem: str
    max_open_files: int
    def __init__(self, pid: _Optional[int] = ..., protocol_version: _Optional[int] = ..., layout_version: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., problem: _Optional[str] = ..., max_open_files: _Optional[int] = ...) -> None: ...

class CliqueStatus(_message.Message):
    __slots__ = ("id", "name", "uid", "state", "age_seconds", "summary", "culprits", "control_bytes", "ranks", "vacancies")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[CliqueStatus.State]
        FORMING: _ClassVar[CliqueStatus.State]
        RUNNING: _ClassVar[CliqueStatus.State]
        STALLED: _ClassVar[CliqueStatus.State]
        FAILED: _ClassVar[CliqueStatus.State]
    STATE_UNSPECIFIED: CliqueStatus.State
    FORMING: CliqueStatus.State
    RUNNING: CliqueStatus.State
    STALLED: CliqueStatus.State
    FAILED: CliqueStatus.State
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CULPRITS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_BYTES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    VACANCIES_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    uid: int
    state: CliqueStatus.State
    age_seconds: float
    summary: str
    culprits: _containers.RepeatedScalarFieldContainer[int]
    control_bytes: int
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    vacancies: _containers.RepeatedCompositeFieldContainer[Vacancy]
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., uid: _Optional[int] = ..., state: _Optional[_Union[CliqueStatus.State, str]] = ..., age_seconds: _Optional[float] = ..., summary: _Optional[str] = ..., culprits: _Optional[_Iterable[int]] = ..., control_bytes: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., vacancies: _Optional[_Iterable[_Union[Vacancy, _Mapping]]] = ...) -> None: ...

class Vacancy(_message.Message):
    __slots__ = ("place", "wanted", "pid", "waiting_seconds", "address")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    place: int
    wanted: bool
    pid: int
    waiting_seconds: float
    address: str
    def __init__(self, place: _Optional[int] = ..., wanted: bool = ..., pid: _Optional[int] = ..., waiting_seconds: _Optional[float] = ..., address: _Optional[str] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("rank", "state", "attached", "pid", "gpu", "call", "step", "wait", "waiting_for", "waiting_seconds", "shared_bytes", "device_bytes", "export_hits", "export_misses", "symmetric_bytes", "place")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[RankStatus.State]
        ABSENT: _ClassVar[RankStatus.State]
        JOINING: _ClassVar[RankStatus.State]
        ACTIVE: _ClassVar[RankStatus.State]
        CLOSING: _ClassVar[RankStatus.State]
        LEFT: _ClassVar[RankStatus.State]
        DEAD: _ClassVar[RankStatus.State]
    STATE_UNSPECIFIED: RankStatus.State
    ABSENT: RankStatus.State
    JOINING: RankStatus.State
    ACTIVE: RankStatus.State
    CLOSING: RankStatus.State
    LEFT: RankStatus.State
    DEAD: RankStatus.State
    class Wait(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[RankStatus.Wait]
        HOST: _ClassVar[RankStatus.Wait]
        HOST_TRANSFER: _ClassVar[RankStatus.Wait]
        GPU: _ClassVar[RankStatus.Wait]
        GPU_TRANSFER: _ClassVar[RankStatus.Wait]
        GPU_KERNEL: _ClassVar[RankStatus.Wait]
    NONE: RankStatus.Wait
    HOST: RankStatus.Wait
    HOST_TRANSFER: RankStatus.Wait
    GPU: RankStatus.Wait
    GPU_TRANSFER: RankStatus.Wait
    GPU_KERNEL: RankStatus.Wait
    RANK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPORT_HITS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_MISSES_FIELD_NUMBER: _ClassVar[int]
    SYMMETRIC_BYTES_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    state: RankStatus.State
    attached: bool
    pid: int
    gpu: str
    call: str
    step: int
    wait: RankStatus.Wait
    waiting_for: _containers.RepeatedScalarFieldContainer[int]
    waiting_seconds: float
    shared_bytes: int
    device_bytes: int
    export_hits: int
    export_misses: int
    symmetric_bytes: int
    place: int
    def __init__(self, rank: _Optional[int] = ..., state: _Optional[_Union[RankStatus.State, str]] = ..., attached: bool = ..., pid: _Optional[int] = ..., gpu: _Optional[str] = ..., call: _Optional[str] = ..., step: _Optional[int] = ..., wait: _Optional[_Union[RankStatus.Wait, str]] = ..., waiting_for: _Optional[_Iterable[int]] = ..., waiting_seconds: _Optional[float] = ..., shared_bytes: _Optional[int] = ..., device_bytes: _Optional[int] = ..., export_hits: _Optional[int] = ..., export_misses: _Optional[int] = ..., symmetric_bytes: _Optional[int] = ..., place: _Optional[int] = ...) -> None: ...
