/* Counts, at each tick of this process's CPU time, whether the running thread holds the GIL. */
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/time.h>

int PyGILState_Check(void);

/* The ticks without the GIL, and those with it. */
atomic_long ticks[2];

static void count(int signal) { ticks[PyGILState_Check() != 0]++; }

void start(void) {
    struct sigaction action = {.sa_handler = count, .sa_flags = SA_RESTART};
    struct itimerval every_millisecond = {{0, 1000}, {0, 1000}};
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &every_millisecond, NULL);
}

void stop(void) { setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL); }
