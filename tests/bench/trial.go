package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A trial is one scenario run against one peer. It is a rig.TB.
//
// Any goroutine may call stop, condemn and advance. The rest belongs to the
// goroutine that runs the scenario.
type trial struct {
	settings
	label string
	// peer is proxy for the released one too, which then has isReleased set.
	peer       peer
	isReleased bool
	// tls is nil unless clients reach the peer with it. The peer then has certFile and keyFile.
	tls               *tls.Config
	certFile, keyFile string
	logins            logins

	// ctx ends with the trial; its cause says why.
	ctx  context.Context
	stop context.CancelCauseFunc

	// etcd is the store, whichever peer is measured.
	etcd *rig.Etcd
	// server and addr are the peer's, once serve has been called.
	server *meter
	addr   string
	// proxy is nil unless the peer is the proxy.
	proxy *rig.Proxy

	etcdMeter *meter
	progress  atomic.Int64
	figures   map[string]figure
	cleanups  []func()
	fatal     bool

	mu sync.Mutex
	// wrong is the first delivery that failed verification.
	wrong error
}

// A capError stops a trial that did nothing wrong, so its figures still count.
type capError string

func (e capError) Error() string { return string(e) }

func runTrial(ctx context.Context, s settings, sc scenario, p peer) outcome {
	t := &trial{settings: s, label: sc.name + "/" + string(p), peer: p, figures: map[string]figure{}}
	if p == released {
		t.peer, t.isReleased = proxy, true
	}
	t.ctx, t.stop = context.WithCancelCause(ctx)
	defer t.stop(nil)

	// Fatalf ends the goroutine that calls it.
	var running sync.WaitGroup
	running.Go(func() {
		t.Logf("starting")
		var options rig.EtcdOptions
		if sc.tls {
			t.tls = new(tls.Config)
			t.certFile, t.keyFile, t.tls.RootCAs = rig.SelfSigned(t, "bench")
		}
		if sc.tls && p == etcd {
			options.ClientTLS, options.Flags = t.tls, []string{"--cert-file=" + t.certFile, "--key-file=" + t.keyFile}
		}
		if sc.tokens != "" {
			options.Flags = append(options.Flags, t.tokenFlags(sc.tokens)...)
		}
		t.startEtcd(options)
		if sc.tokens != "" {
			t.logIn()
		}
		sc.run(t)
	})
	running.Wait()
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
	debug.FreeOSMemory()

	out := t.outcome()
	if out.stop != nil {
		t.Logf("%s: %s", out.stop.Kind, out.stop.Reason)
	}
	return out
}

// startEtcd gives the trial an empty store.
func (t *trial) startEtcd(options rig.EtcdOptions) {
	options.Fsync = !t.NoFsync
	t.etcd = rig.Cluster(t, 1, options).Members[0]
	t.etcdMeter = &meter{name: "etcd", process: t.etcd.Process}
}

func (t *trial) outcome() outcome {
	cause := context.Cause(t.ctx)
	switch {
	case t.wrong != nil:
		return outcome{stop: &stop{stopWrong, t.wrong.Error()}}
	case cause == nil:
		return outcome{figures: t.figures}
	case t.capped():
		return outcome{figures: t.figures, stop: &stop{stopCapped, cause.Error()}}
	default:
		return outcome{figures: t.figures, stop: &stop{stopFailed, cause.Error()}}
	}
}

func (t *trial) capped() bool {
	_, ok := errors.AsType[capError](context.Cause(t.ctx))
	return ok
}

// condemn stops the trial for a wrong delivery, which outranks any other reason
// and voids its figures.
func (t *trial) condemn(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.wrong == nil {
		t.wrong = err
	}
	t.stop(err)
}

// serve puts the peer in front of etcd, and returns what it uses when idle.
// The options apply only if the peer is the proxy.
func (t *trial) serve(options rig.ProxyOptions) usage {
	switch t.peer {
	case proxy:
		options.Endpoints = []string{t.etcd.Addr}
		if options.Binary == "" {
			options.Binary = t.caddy()
		}
		if t.logins.root != "" {
			options.Cluster = cmp.Or(options.Cluster, "username mirror\npassword "+password)
		}
		if t.tls != nil {
			t.addr = rig.Addr(t)
			options.Sites += fmt.Sprintf("\nhttps://%s {\ntls %s %s\netcd_proxy {\n%s\n}\n}", t.addr, t.certFile, t.keyFile, options.Handler)
		}
		t.proxy = rig.StartProxy(t, options)
		t.server = &meter{name: "the proxy", process: t.proxy.Process}
		if t.tls == nil {
			t.addr = t.proxy.Addr
		}
	case grpcProxy:
		g := rig.StartGRPCProxy(t, []string{t.etcd.Addr})
		t.addr, t.server = g.Addr, &meter{name: "grpc-proxy", process: g.Process}
	case etcd:
		t.addr, t.server = t.etcd.Addr, t.etcdMeter
	}
	return t.server.read()
}

// size scales a full-size count.
func (t *trial) size(n int) int { return max(1, int(float64(n)*t.Scale)) }

// span scales a full-size duration, but leaves enough to measure.
func (t *trial) span(d time.Duration) time.Duration {
	return max(time.Second, time.Duration(float64(d)*t.Scale))
}

// putsWithin returns the most puts that a rate can make in so many time caps.
func (t *trial) putsWithin(caps, rate int) int {
	return caps * rate * int((t.TimeCap + 2*time.Second).Seconds())
}

// advance counts finished operations, for the progress lines.
func (t *trial) advance(n int) { t.progress.Add(int64(n)) }

// record keeps a figure. After a cap it is marked as partial, and after a
// failure it is dropped.
func (t *trial) record(m measure, value float64) {
	if math.IsNaN(value) || math.IsInf(value, 0) || (t.ctx.Err() != nil && !t.capped()) {
		return
	}
	t.figures[m.Name] = figure{Value: value, Partial: t.capped()}
}

// recordAtLeast keeps a lower bound, for a wait that the scenario itself gave up.
func (t *trial) recordAtLeast(m measure, value float64) {
	t.record(m, value)
	if f, ok := t.figures[m.Name]; ok {
		t.figures[m.Name] = figure{Value: f.Value, Partial: true}
	}
}

// exitIfStopped ends the scenario if the trial has been stopped.
func (t *trial) exitIfStopped() {
	if t.ctx.Err() != nil {
		runtime.Goexit()
	}
}

func (t *trial) Helper()          {}
func (t *trial) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *trial) Logf(format string, args ...any) {
	log.Printf("%s: %s", t.label, fmt.Sprintf(format, args...))
}

func (t *trial) Fatalf(format string, args ...any) {
	t.fatal = true
	t.stop(fmt.Errorf(format, args...))
	runtime.Goexit()
}

// Failed decides whether the rig prints the servers' logs. Peers give way under
// some loads as a matter of course, and their logs would bury the progress.
func (t *trial) Failed() bool {
	cause := context.Cause(t.ctx)
	return t.fatal || (t.peer == proxy && !t.isReleased && cause != nil && !errors.Is(cause, context.Canceled))
}

func (t *trial) TempDir() string {
	dir, err := os.MkdirTemp("", "caddy-etcd-bench-")
	if err != nil {
		t.Fatalf("%v", err)
	}
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			t.Logf("%v", err)
		}
	})
	return dir
}
