from clique_proto.v1 import clique_pb2 as _clique_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LeaseRequest(_message.Message):
    __slots__ = ("hello", "attach", "resume", "put_handle", "get_handle", "drop_handle", "expire", "goodbye", "shrink", "places", "token")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    PUT_HANDLE_FIELD_NUMBER: _ClassVar[int]
    GET_HANDLE_FIELD_NUMBER: _ClassVar[int]
    DROP_HANDLE_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    SHRINK_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    attach: Attach
    resume: Resume
    put_handle: PutHandle
    get_handle: GetHandle
    drop_handle: DropHandle
    expire: Expire
    goodbye: Goodbye
    shrink: _clique_pb2.ShrinkRequest
    places: Places
    token: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., attach: _Optional[_Union[Attach, _Mapping]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., put_handle: _Optional[_Union[PutHandle, _Mapping]] = ..., get_handle: _Optional[_Union[GetHandle, _Mapping]] = ..., drop_handle: _Optional[_Union[DropHandle, _Mapping]] = ..., expire: _Optional[_Union[Expire, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., shrink: _Optional[_Union[_clique_pb2.ShrinkRequest, _Mapping]] = ..., places: _Optional[_Union[Places, _Mapping]] = ..., token: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "layout_version")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    layout_version: int
    def __init__(self, protocol_version: _Optional[int] = ..., layout_version: _Optional[int] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Resume(_message.Message):
    __slots__ = ("clique", "name", "rank", "processes", "vacant", "joined", "places")
    CLIQUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    VACANT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    clique: int
    name: bytes
    rank: int
    processes: _containers.RepeatedScalarFieldContainer[int]
    vacant: int
    joined: int
    places: Places
    def __init__(self, clique: _Optional[int] = ..., name: _Optional[bytes] = ..., rank: _Optional[int] = ..., processes: _Optional[_Iterable[int]] = ..., vacant: _Optional[int] = ..., joined: _Optional[int] = ..., places: _Optional[_Union[Places, _Mapping]] = ...) -> None: ...

class Places(_message.Message):
    __slots__ = ("held", "vacant", "joined", "wanted")
    class WantedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    HELD_FIELD_NUMBER: _ClassVar[int]
    VACANT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedScalarFieldContainer[int]
    vacant: _containers.RepeatedScalarFieldContainer[int]
    joined: _containers.RepeatedScalarFieldContainer[int]
    wanted: _containers.ScalarMap[int, str]
    def __init__(self, held: _Optional[_Iterable[int]] = ..., vacant: _Optional[_Iterable[int]] = ..., joined: _Optional[_Iterable[int]] = ..., wanted: _Optional[_Mapping[int, str]] = ...) -> None: ...

class PutHandle(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...

class GetHandle(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...

class DropHandle(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...

class Expire(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaseReply(_message.Message):
    __slots__ = ("error", "token", "watched_ranks", "answered")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    WATCHED_RANKS_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    error: str
    token: bytes
    watched_ranks: _containers.RepeatedScalarFieldContainer[int]
    answered: bool
    def __init__(self, error: _Optional[str] = ..., token: _Optional[bytes] = ..., watched_ranks: _Optional[_Iterable[int]] = ..., answered: bool = ...) -> None: ...
