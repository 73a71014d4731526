/* A coverage-guided fuzzer for all that a peer's bytes reach in the engine: the deframer, stripes, resumable
 * links, channels and the matcher. `make fuzz` runs it.
 *
 * An input is a script (script.c) that feeds bytes to a rank through its links (port.c), and meanwhile has
 * the rank make and cancel calls. Python's part, the handling of events, is played by rank.c. An input fails
 * if a sanitizer objects, if an assertion fails, or if a call is still open or memory is still held once the
 * links have ended.
 *
 * Each buffer is an allocation of its own, freed as soon as its call has ended, so any later touch is
 * reported.
 */
#pragma once

#include <assert.h>

#include "links/deframer.h"
#include "matching.h"
#include "step.h"

/* The first four are also the numbers of the peers whose links they are, or begin. */
enum { PLAIN_PORT, STRETCHED_PORT, STRIPED_PORT, RESUMABLE_PORT, SECOND_STRIPE, LATE_STRIPE, PORTS };
enum { PEERS = 4, CONTEXTS = 2, CALLS = 8, MOST_LOANS = 16 };

/* A link whose incoming bytes come from the script, and whose outgoing frames are checked and dropped. */
typedef struct {
    link_t link;
    deframer_t deframer;
    bool is_full, borrows;
    int loan_count;
    struct {
        transfer_t *transfer;
        const char *memory;
        size_t size;
    } loans[MOST_LOANS];
} port_t;

void port_init(port_t *port, size_t stretch);
/* Gives back every loan, and has room again. */
void port_catch_up(port_t *port);
void port_spoil(port_t *port);

/* Reports memory that must not be read. */
void check_readable(const void *memory, size_t size);
/* The engine's next `successes` allocations succeed, and the one after them fails. */
void fail_allocation_after(int successes);

void rank_begin(void);
void rank_end(void);
port_t *rank_port(int index);
channel_t *rank_channel(int peer);
ledger_t *rank_ledger(int context);
void rank_feed(int port, const char *bytes, size_t size);
/* Gives the resumable link a new connection, if it needs one. */
void rank_redial(void);
/* Adds the late stripe, whose number stands for the second until then. Later it changes how many are used. */
void rank_widen(void);
/* A round of the engine's, and then its events. */
void rank_turn(void);

/* Each of these does nothing unless the call is in a state that allows it. */
void rank_open(int call, int context, const char *tag, const char *signature);
/* `step` has its sizes, and is given its memory. */
void rank_post(int call, step_t step, uint64_t strand, bool in_place, bool is_scattered);
/* The call's coroutine returns. */
void rank_leave(int call);
void rank_cancel(int call);
