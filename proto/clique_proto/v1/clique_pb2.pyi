from clique_proto.v1 import status_pb2 as _status_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("token", "name", "rank", "size", "timeout_seconds", "process", "again", "mode")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FORM: _ClassVar[JoinRequest.Mode]
        REJOIN: _ClassVar[JoinRequest.Mode]
        REJOIN_OR_FORM: _ClassVar[JoinRequest.Mode]
    FORM: JoinRequest.Mode
    REJOIN: JoinRequest.Mode
    REJOIN_OR_FORM: JoinRequest.Mode
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    AGAIN_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    name: bytes
    rank: int
    size: int
    timeout_seconds: float
    process: int
    again: bool
    mode: JoinRequest.Mode
    def __init__(self, token: _Optional[bytes] = ..., name: _Optional[bytes] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., process: _Optional[int] = ..., again: bool = ..., mode: _Optional[_Union[JoinRequest.Mode, str]] = ...) -> None: ...

class ShrinkRequest(_message.Message):
    __slots__ = ("token", "old_token", "grow")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    OLD_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GROW_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    old_token: bytes
    grow: bool
    def __init__(self, token: _Optional[bytes] = ..., old_token: _Optional[bytes] = ..., grow: bool = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("formed", "not_formed")
    FORMED_FIELD_NUMBER: _ClassVar[int]
    NOT_FORMED_FIELD_NUMBER: _ClassVar[int]
    formed: Formed
    not_formed: NotFormed
    def __init__(self, formed: _Optional[_Union[Formed, _Mapping]] = ..., not_formed: _Optional[_Union[NotFormed, _Mapping]] = ...) -> None: ...

class Formed(_message.Message):
    __slots__ = ("clique", "processes", "vacant", "joined")
    CLIQUE_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    VACANT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    clique: int
    processes: _containers.RepeatedScalarFieldContainer[int]
    vacant: int
    joined: int
    def __init__(self, clique: _Optional[int] = ..., processes: _Optional[_Iterable[int]] = ..., vacant: _Optional[int] = ..., joined: _Optional[int] = ...) -> None: ...

class NotFormed(_message.Message):
    __slots__ = ("cause", "ranks", "message")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CAUSE_UNSPECIFIED: _ClassVar[NotFormed.Cause]
        TIMEOUT: _ClassVar[NotFormed.Cause]
        LOST: _ClassVar[NotFormed.Cause]
        MISMATCH: _ClassVar[NotFormed.Cause]
        NO_RESOURCES: _ClassVar[NotFormed.Cause]
        NOT_RUNNING: _ClassVar[NotFormed.Cause]
        NO_NEWCOMERS: _ClassVar[NotFormed.Cause]
    CAUSE_UNSPECIFIED: NotFormed.Cause
    TIMEOUT: NotFormed.Cause
    LOST: NotFormed.Cause
    MISMATCH: NotFormed.Cause
    NO_RESOURCES: NotFormed.Cause
    NOT_RUNNING: NotFormed.Cause
    NO_NEWCOMERS: NotFormed.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    cause: NotFormed.Cause
    ranks: _containers.RepeatedScalarFieldContainer[int]
    message: str
    def __init__(self, cause: _Optional[_Union[NotFormed.Cause, str]] = ..., ranks: _Optional[_Iterable[int]] = ..., message: _Optional[str] = ...) -> None: ...
