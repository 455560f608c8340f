//! The numbers in `linux/netfilter/nf_tables.h` that we use.

macro_rules! numbers {
    ($($group:ident { $($name:ident = $value:expr),* })*) => {
        $(pub mod $group { $(pub const $name: u16 = $value;)* })*
    };
}

numbers! {
    flag {
        REQUEST = 0x1, ACK = 0x4, DUMP = 0x300,
        EXCLUSIVE = 0x200, CREATE = 0x400, APPEND = 0x800
    }
    message {
        NEW_TABLE = 0xa00, GET_TABLE = 0xa01, DELETE_TABLE = 0xa02,
        NEW_CHAIN = 0xa03, GET_CHAIN = 0xa04, DELETE_CHAIN = 0xa05,
        NEW_RULE = 0xa06, GET_RULE = 0xa07, DELETE_RULE = 0xa08,
        NEW_SET = 0xa09, GET_SET = 0xa0a, DELETE_SET = 0xa0b,
        NEW_ELEMENTS = 0xa0c, GET_ELEMENTS = 0xa0d, DELETE_ELEMENTS = 0xa0e,
        NEW_GENERATION = 0xa0f, GET_GENERATION = 0xa10,
        NEW_OBJECT = 0xa12, GET_OBJECT = 0xa13, DELETE_OBJECT = 0xa14,
        NEW_FLOWTABLE = 0xa16, GET_FLOWTABLE = 0xa17, DELETE_FLOWTABLE = 0xa18
    }
    // Every message about a table's contents names the table first.
    any { TABLE = 1, LIST_ITEM = 1 }
    generation { ID = 1, PID = 2, PROCESS = 3 }
    table { FLAGS = 2, HANDLE = 4, USERDATA = 6 }
    chain { NAME = 3, HOOK = 4, POLICY = 5, TYPE = 7, FLAGS = 10, ID = 11, USERDATA = 12 }
    hook { NUMBER = 1, PRIORITY = 2 }
    rule { CHAIN = 2, HANDLE = 3, EXPRESSIONS = 4, POSITION = 6, USERDATA = 7, CHAIN_ID = 11 }
    set {
        NAME = 2, FLAGS = 3, KEY_TYPE = 4, KEY_LEN = 5, DATA_TYPE = 6, DATA_LEN = 7, POLICY = 8,
        DESCRIPTION = 9, ID = 10, TIMEOUT = 11, GC_INTERVAL = 12, USERDATA = 13, OBJECT_TYPE = 15,
        EXPRESSION = 17, EXPRESSIONS = 18, DESCRIPTION_SIZE = 1
    }
    elements { SET = 2, LIST = 3, SET_ID = 4 }
    element {
        KEY = 1, DATA = 2, FLAGS = 3, EXPIRATION = 5, USERDATA = 6, EXPRESSION = 7, PAD = 8,
        OBJECT = 9, KEY_END = 10, EXPRESSIONS = 11
    }
    object { NAME = 2, TYPE = 3, DATA = 4, USERDATA = 8 }
    flowtable { NAME = 2, HOOK = 3, FLAGS = 7 }
    data { VALUE = 1, VERDICT = 2 }
    verdict { CODE = 1, CHAIN = 2, CHAIN_ID = 3 }
    expr { NAME = 1, DATA = 2 }
    meta { INTO = 1, KEY = 2 }
    payload { INTO = 1, BASE = 2, OFFSET = 3, LEN = 4 }
    ct { INTO = 1, KEY = 2, DIRECTION = 3 }
    fib { INTO = 1, RESULT = 2, FLAGS = 3 }
    bitwise { FROM = 1, INTO = 2, LEN = 3, MASK = 4, XOR = 5, OP = 6 }
    cmp { REGISTER = 1, OP = 2, DATA = 3 }
    range { REGISTER = 1, OP = 2, FIRST = 3, LAST = 4 }
    lookup { SET = 1, REGISTER = 2, INTO = 3, SET_ID = 4, FLAGS = 5 }
    dynset {
        SET = 1, SET_ID = 2, OP = 3, KEY = 4, DATA = 5, TIMEOUT = 6, EXPRESSION = 7, FLAGS = 9,
        EXPRESSIONS = 10
    }
    objref { TYPE = 1, NAME = 2, REGISTER = 3, SET = 4, SET_ID = 5 }
    counter { BYTES = 1, PACKETS = 2 }
    limit { COUNT = 1, SECONDS = 2, BURST = 3, TYPE = 4, FLAGS = 5 }
    log { GROUP = 1, PREFIX = 2, LEVEL = 5 }
    reject { TYPE = 1, CODE = 2 }
    immediate { INTO = 1, DATA = 2 }
    exthdr { INTO = 1, TYPE = 2, OFFSET = 3, LEN = 4, FLAGS = 5, OP = 6, FROM = 7 }
    socket { KEY = 1, INTO = 2 }
    rt { INTO = 1, KEY = 2 }
    byteorder { FROM = 1, INTO = 2, OP = 3, LEN = 4, SIZE = 5 }
    connlimit { COUNT = 1, FLAGS = 2 }
    helper { NAME = 1, FAMILY = 2, PROTOCOL = 3 }
    osf { FLAGS = 3 }
    quota { FLAGS = 2, CONSUMED = 4 }
    offload { FLOWTABLE = 1 }
    nat { TYPE = 1, FAMILY = 2, FIRST_ADDRESS = 3, FIRST_PORT = 5, FLAGS = 7 }
    masq { FLAGS = 1, FIRST_PORT = 2 }
    redir { FIRST_PORT = 1, FLAGS = 3 }
    xt { NAME = 1, REVISION = 2, INFO = 3 }
    // Only in stored rulesets, to say what is ours.
    stored { UNIT_MESSAGE = 0xaff, OURS = 0x3f00, UNIT = 0x3f01, SLOT = 0x3f02 }
}

pub const CHAIN_IS_ANONYMOUS: u32 = 0x4;
pub const ELEMENT_ENDS_INTERVAL: u32 = 0x1;
pub const DYNSET_HAS_EXPRESSIONS: u32 = 0x2;
pub const QUOTA_IS_DEPLETED: u32 = 0x2;
pub const LOG_LEVEL_DEFAULT: u32 = 4;
pub const SOURCE_NAT: u32 = 0;
pub const DESTINATION_NAT: u32 = 1;
pub const NAT_HAS_ADDRESS: u32 = 0x1;
pub const NAT_HAS_PORT: u32 = 0x2;
/// The last of the four wide registers, which `nft` leaves alone unless a key is over 48 bytes long.
pub const OWN_REGISTER: u32 = 4;
pub const ROUTE_IS_IPSEC: u32 = 4;
pub const TO_NETWORK_ORDER: u32 = 1;
pub const COUNTER_OBJECT: u32 = 1;
pub const QUOTA_OBJECT: u32 = 2;
pub const HELPER_OBJECT: u32 = 3;
pub const SYNPROXY_OBJECT: u32 = 10;

pub const DROP: i32 = 0;
pub const ACCEPT: i32 = 1;
pub const CONTINUE: i32 = -1;
pub const JUMP: i32 = -3;
pub const GOTO: i32 = -4;
pub const RETURN: i32 = -5;
