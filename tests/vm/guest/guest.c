/* A guest for tests and benchmarks: no kernel, one command a line on the serial port, and one
 * line "=VALUE" in reply. Numbers are hexadecimal. A page is 4 KiB, counted as in a snapshot's
 * memory file; pages below 0x2000 are the guest's own. A block is 4 KiB of the first disk.
 *
 *   w PAGE COUNT SEED    fill pages; seed 0 writes zeros     W BLOCK COUNT SEED   fill blocks
 *   s PAGE COUNT         checksum pages                      S BLOCK COUNT        checksum blocks
 *   t PAGE COUNT         add up the first word of each page
 *   c PAGE COUNT FROM    copy pages, shifted by a word so that their content is new
 *   n                    how many fills there have been since boot
 *
 * Build: gcc -O2 -ffreestanding -nostdlib -static -no-pie -fno-pie -mgeneral-regs-only
 *   -mno-red-zone -fno-stack-protector -fcf-protection=none -Wl,-Ttext-segment=0x1000000
 */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

#define PAGE_ALIGNED __attribute__((aligned(4096)))
#define BARRIER() __asm__ volatile("" ::: "memory")

enum { WORDS = 512, MAPPED_GIB = 18, SERIAL = 0x3f8, QUEUE = 4 };

static void out(u16 port, u8 value) { __asm__ volatile("outb %0, %1" ::"a"(value), "Nd"(port)); }

static u8 in(u16 port) {
    u8 value;
    __asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"(port));
    return value;
}

/* Memory */

static u64 top_table[WORDS] PAGE_ALIGNED, gib_table[WORDS] PAGE_ALIGNED;
static u64 leaf_tables[MAPPED_GIB * WORDS] PAGE_ALIGNED;

/* Firecracker maps only the first GiB. */
static void map_memory(void) {
    for (u64 i = 0; i < MAPPED_GIB * WORDS; i++) leaf_tables[i] = i << 21 | 0x83;
    for (u64 i = 0; i < MAPPED_GIB; i++) gib_table[i] = (u64)&leaf_tables[i * WORDS] | 3;
    top_table[0] = (u64)gib_table | 3;
    __asm__ volatile("mov %0, %%cr3" ::"r"(top_table) : "memory");
}

/* The memory file leaves out the gap between 3 and 4 GiB. */
static u64 *page_at(u64 page) { return (u64 *)((page < 0xc0000 ? page : page + 0x40000) << 12); }

static void fill(u64 *words, u64 index, u64 seed) {
    u64 count = WORDS, value = seed * (index * 0x9e3779b97f4a7c15 | 1);
    __asm__ volatile("rep stosq" : "+D"(words), "+c"(count) : "a"(value) : "memory");
}

static void copy(u64 *to, const u64 *from) {
    u64 count = WORDS;
    __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count)::"memory");
}

static u64 checksum(u64 sum, const volatile u64 *words) {
#pragma GCC unroll 16
    for (int i = 0; i < WORDS; i++) sum = sum * 31 + words[i];
    return sum;
}

/* The disk: virtio over MMIO, one request at a time, polled. */

static volatile u32 *disk;
static u64 block[WORDS] PAGE_ALIGNED;
static struct { u64 address; u32 length; u16 flags, next; } descriptors[QUEUE] PAGE_ALIGNED;
static volatile struct { u16 flags, index, ring[QUEUE], event; } available PAGE_ALIGNED;
static volatile struct { u16 flags, index; u32 ring[2 * QUEUE]; u16 event; } used PAGE_ALIGNED;

static u64 hex(const char **text) {
    u64 value = 0;
    while (**text == ' ') ++*text;
    for (char c; (c = **text) >= '0'; ++*text) value = value << 4 | (c <= '9' ? c - '0' : c - 'a' + 10);
    return value;
}

/* The command line has "virtio_mmio.device=4K@0x..." for each device. */
static void find_disk(const char *line) {
    while (*line && !disk) {
        if (*line++ != '@') continue;
        line += 2;
        u64 address = 0;
        for (; *line != ':'; line++) address = address << 4 | (*line <= '9' ? *line - '0' : *line - 'a' + 10);
        if (((volatile u32 *)address)[0x08 / 4] == 2) disk = (volatile u32 *)address;
    }
    if (!disk) return;
    disk[0x70 / 4] = 1, disk[0x70 / 4] = 3; /* acknowledged, driver */
    disk[0x24 / 4] = 1, disk[0x20 / 4] = 1; /* VIRTIO_F_VERSION_1 */
    disk[0x70 / 4] = 11;                    /* features accepted */
    disk[0x30 / 4] = 0, disk[0x38 / 4] = QUEUE;
    disk[0x80 / 4] = (u64)descriptors, disk[0x90 / 4] = (u64)&available, disk[0xa0 / 4] = (u64)&used;
    disk[0x44 / 4] = 1, disk[0x70 / 4] = 15; /* queue ready, driver ready */
}

/* Returns 0 on success. */
static u8 transfer(u64 index, int write) {
    static struct { u32 type, reserved; u64 sector; } header;
    static volatile u8 status;
    if (!disk) return 1;
    header.type = write, header.sector = index * 8;
    descriptors[0] = (typeof(*descriptors)){(u64)&header, sizeof header, 1, 1};
    descriptors[1] = (typeof(*descriptors)){(u64)block, sizeof block, write ? 1 : 3, 2};
    descriptors[2] = (typeof(*descriptors)){(u64)&status, 1, 2, 0};
    BARRIER();
    available.index++; /* Every ring entry names descriptor 0. */
    disk[0x50 / 4] = 0;
    while (used.index != available.index) __asm__ volatile("pause");
    BARRIER();
    return status;
}

/* Commands */

static u64 run(const char *line) {
    static u64 fills;
    char command = *line++;
    u64 first = hex(&line), count = hex(&line), seed = hex(&line), sum = 0;
    for (u64 i = first; i < first + count; i++) {
        if (command == 'w') fill(page_at(i), i, seed);
        if (command == 'c') copy(page_at(i), page_at(seed + i - first) + 1);
        if (command == 's') sum = checksum(sum, page_at(i));
        if (command == 't') sum += *(volatile u64 *)page_at(i);
        if (command == 'W') fill(block, i, seed);
        if ((command == 'W' || command == 'S') && transfer(i, command == 'W')) return -1;
        if (command == 'S') sum = checksum(sum, block);
    }
    if (command == 'w' || command == 'W') return ++fills;
    return command == 'n' ? fills : sum;
}

static void reply(u64 value) {
    out(SERIAL, '=');
    int shift = value ? (63 - __builtin_clzl(value)) & ~3 : 0;
    for (; shift >= 0; shift -= 4) out(SERIAL, "0123456789abcdef"[value >> shift & 15]);
    out(SERIAL, '\n');
}

/* Every interrupt comes here on a fresh stack and never returns, so an idle guest costs no CPU. */
__attribute__((noreturn, used)) static void serve(void) {
    static char line[80];
    static u32 length;
    out(0x20, 0x20); /* end of interrupt */
    while (in(SERIAL + 5) & 1) {
        char c = in(SERIAL);
        if (c == '\n') line[length] = 0, length = 0, reply(run(line));
        else if (length < sizeof line - 1) line[length++] = c;
    }
    for (;;) __asm__ volatile("sti; hlt");
}

extern char on_interrupt[];

static void enable_serial_interrupt(void) {
    static u64 gates[2 * 48] PAGE_ALIGNED;
    u64 entry = (u64)on_interrupt, code_segment;
    __asm__("mov %%cs, %0" : "=r"(code_segment));
    for (int i = 32; i < 48; i++)
        gates[2 * i] = (entry & 0xffff) | code_segment << 16 | 0x8eul << 40 | entry >> 16 << 48;
    struct __attribute__((packed)) { u16 limit; u64 base; } table = {sizeof gates - 1, (u64)gates};
    __asm__ volatile("lidt %0" ::"m"(table) : "memory");
    /* The 8259: vectors from 32, and all lines masked but the serial port's. */
    out(0x20, 0x11), out(0x21, 32), out(0x21, 4), out(0x21, 1), out(0x21, 0xef);
    out(SERIAL + 1, 1);
}

__attribute__((noreturn, used)) static void boot(const u8 *boot_params) {
    map_memory();
    find_disk((const char *)(u64) * (const u32 *)(boot_params + 0x228));
    enable_serial_interrupt();
    serve();
}

__asm__(".bss; .balign 16; .skip 16384; stack_top:\n"
        ".text; .globl _start\n"
        "_start:       mov $stack_top, %rsp; mov %rsi, %rdi; call boot\n"
        "on_interrupt: mov $stack_top, %rsp; call serve\n");
