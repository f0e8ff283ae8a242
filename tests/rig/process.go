package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

const logTailLines = 60

// A Process is a child program that can be killed, frozen and started again.
// It is killed at cleanup, and on Linux also if this process dies.
type Process struct {
	tb      TB
	name    string
	logPath string
	// command gives the extra environment and the arguments of the next run.
	command func() (env, argv []string)

	// lifecycle orders restarts, so that no run is replaced while it lives.
	lifecycle sync.Mutex
	// current is never nil: before the first start it is a run that has exited.
	current atomic.Pointer[run]
}

// A run is one execution of a Process.
type run struct {
	proc   *os.Process
	frozen atomic.Bool
	exited chan struct{}
	// err is the exit status, set before exited is closed.
	err error
}

// Start runs argv with env added to the environment. The name labels its log.
func Start(tb TB, name string, env []string, argv ...string) *Process {
	tb.Helper()
	p := newProcess(tb, name, func() ([]string, []string) { return env, argv })
	p.Restart()
	return p
}

func newProcess(tb TB, name string, command func() (env, argv []string)) *Process {
	skipIfShort(tb)
	p := &Process{tb: tb, name: name, command: command, logPath: filepath.Join(tb.TempDir(), "log")}
	never := &run{exited: make(chan struct{})}
	close(never.exited)
	p.current.Store(never)
	tb.Cleanup(func() {
		p.Kill()
		log := p.Log()
		if tb.Failed() && p.PID() != 0 {
			tb.Logf("end of the log of %s:\n%s", name, tail(log, logTailLines))
		}
		// A program built with -race reports and goes on.
		if _, after, raced := strings.Cut(log, "WARNING: DATA RACE"); raced {
			report, _, _ := strings.Cut(after, "==========")
			tb.Fatalf("%s had a data race:%s", name, report)
		}
	})
	return p
}

// Restart kills the process if it is running, and starts it again. It does not
// wait for the program to serve.
func (p *Process) Restart() {
	p.tb.Helper()
	p.lifecycle.Lock()
	defer p.lifecycle.Unlock()
	p.Kill()
	r, err := p.launch()
	if err != nil {
		p.tb.Fatalf("starting %s: %v", p.name, err)
	}
	p.current.Store(r)
}

func (p *Process) launch() (*run, error) {
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()

	env, argv := p.command()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(inheritedEnv(), env...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = dieWithParent()

	r := &run{exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The parent-death signal follows the thread that forked, so that
		// thread must live as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		r.proc = cmd.Process
		started <- err
		if err == nil {
			r.err = cmd.Wait()
			close(r.exited)
		}
	}()
	return r, <-started
}

// inheritedEnv leaves out the user's own etcd settings, which would point a
// child at a real cluster.
func inheritedEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "ETCD_") || strings.HasPrefix(v, "ETCDCTL_")
	})
}

// PID returns the ID of the latest run, or 0 before the first.
func (p *Process) PID() int {
	if r := p.current.Load(); r.proc != nil {
		return r.proc.Pid
	}
	return 0
}

// Exited returns a channel that is closed when the latest run has ended.
func (p *Process) Exited() <-chan struct{} { return p.current.Load().exited }

// Running reports whether the process is alive and not frozen.
func (p *Process) Running() bool {
	r := p.current.Load()
	return !r.done() && !r.frozen.Load()
}

// Kill sends SIGKILL and waits for the exit. Any goroutine may call it.
func (p *Process) Kill() {
	r := p.current.Load()
	p.signal(r, syscall.SIGKILL)
	<-r.exited
}

// Stop sends SIGTERM, waits, and returns the exit status: nil for 0, else an
// *exec.ExitError. etcd ends by raising the signal again, so its status is not
// nil. A process that is still there after 30 seconds is killed.
func (p *Process) Stop() error {
	r := p.current.Load()
	p.signal(r, syscall.SIGTERM)
	p.Thaw()
	select {
	case <-r.exited:
		return r.err
	case <-time.After(patience):
		p.Kill()
		return fmt.Errorf("%s was still running %v after SIGTERM", p.name, patience)
	}
}

// Freeze suspends the process. Its connections stay open and silent.
func (p *Process) Freeze() {
	r := p.current.Load()
	r.frozen.Store(true)
	p.signal(r, syscall.SIGSTOP)
	// Each thread stops in its own time, and may answer a request before that.
	for deadline := time.Now().Add(patience); !r.done() && !stopped(r.proc.Pid) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}

// stopped reports whether no thread of a process is running. Without /proc it cannot
// tell, and reports true.
func stopped(pid int) bool {
	threads, _ := procfs.AllThreads(pid)
	return !slices.ContainsFunc(threads, func(thread procfs.Proc) bool {
		stat, err := thread.Stat()
		return err == nil && stat.State != "T"
	})
}

// Thaw undoes Freeze.
func (p *Process) Thaw() {
	r := p.current.Load()
	p.signal(r, syscall.SIGCONT)
	r.frozen.Store(false)
}

// Log returns the standard output and error of every run so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.logPath)
	if err != nil {
		return fmt.Sprintf("(no log: %v)", err)
	}
	return string(text)
}

func (p *Process) signal(r *run, sig syscall.Signal) {
	if r.done() {
		return
	}
	if err := r.proc.Signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.tb.Logf("sending %v to %s: %v", sig, p.name, err)
	}
}

// await is Eventually, but gives up as soon as the process has exited.
func (p *Process) await(what string, cond func() bool) {
	p.tb.Helper()
	Eventually(p.tb, p.name+" "+what, func() bool {
		if r := p.current.Load(); r.done() {
			p.tb.Fatalf("%s exited (%v) while it was expected %s", p.name, r.err, what)
		}
		return cond()
	})
}

func (r *run) done() bool { return isClosed(r.exited) }

func tail(text string, n int) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
