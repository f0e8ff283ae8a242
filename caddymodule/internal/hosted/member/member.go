// Package member runs an etcd member inside this process.
package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const (
	// maxSocketPath fits every platform's sockaddr_un.
	maxSocketPath = 100
	stopTimeout   = 10 * time.Second
	// abandonTimeout is for a member that is no longer wanted while it starts.
	abandonTimeout = 3 * time.Second
)

// ErrFailed marks an error at which etcd would have exited. The member may still
// hold its files and ports.
var ErrFailed = errors.New("the member has failed")

// errStopped is the fault of a member that has stopped itself, as one that is removed does.
var errStopped = errors.New("the member has stopped")

// A Member is a running etcd server.
type Member struct {
	etcd *embed.Etcd
	gate *tokens.Gate
	// config and settings are as at the start. defaultQuota stands in for a quota that is not set.
	config       Config
	settings     fixedSettings
	defaultQuota int64
	// peers is nil without a peer URL.
	peers  *peerPort
	socket string
	// tempDir holds the socket, if the data directory's path is too long for it.
	tempDir string
	// compactor and withdrawMetrics are set with etcd.
	compactor       *compactor
	withdrawMetrics func()
	// stopping is set by Close.
	stopping atomic.Bool

	// failed ends when etcd meets an error at which it would exit.
	failed context.Context
	fail   context.CancelCauseFunc
}

// Start returns once the member listens, which may be before it has a quorum.
func Start(ctx context.Context, dir *Dir, cfg Config, how Bootstrap, log *zap.Logger) (*Member, error) {
	m := &Member{socket: dir.Socket().Address, defaultQuota: dir.defaultQuota()}
	cfg = m.withDefaults(cfg)
	m.config, m.settings = cfg, cfg.fixedSettings()
	m.failed, m.fail = context.WithCancelCause(context.Background())
	if len(m.socket) > maxSocketPath {
		tempDir, err := os.MkdirTemp("", "caddy-etcd-")
		if err != nil {
			return nil, err
		}
		m.tempDir, m.socket = tempDir, filepath.Join(tempDir, socketFile)
	}
	ec, err := cfg.forEtcd(ctx, dir.path, m.socket, how)
	if err == nil {
		log = log.WithOptions(
			zap.IncreaseLevel(max(zap.WarnLevel, log.Level())),
			zap.WrapCore(func(core zapcore.Core) zapcore.Core { return filterCore{core, &m.stopping} }),
			zap.WithFatalHook(stopHook{m}), zap.WithPanicHook(stopHook{m}),
		)
		ec.ZapLoggerBuilder = embed.NewZapLoggerBuilder(log)
		err = m.filterPorts(ec, cfg.AuthToken, log)
	}
	if err == nil {
		err = m.launch(ctx, ec)
	}
	if err != nil {
		m.Close()
		return nil, fmt.Errorf("starting the member in %s: %w", dir.path, err)
	}
	return m, nil
}

// filterPorts puts a gate before the client ports, and takes the peer port over.
func (m *Member) filterPorts(ec *embed.Config, options tokens.Options, log *zap.Logger) error {
	signer, err := options.Load()
	if err != nil {
		return err
	}
	m.gate = tokens.NewGate(signer)
	ec.GRPCAdditionalServerOptions = m.gate.ServerOptions()
	if len(ec.ListenPeerUrls) > 0 {
		m.peers, err = listenToPeers(ec.ListenPeerUrls, ec.PeerTLSInfo, log)
		ec.ListenPeerUrls = nil
	}
	return err
}

func (m *Member) launch(ctx context.Context, ec *embed.Config) error {
	started := make(chan *embed.Etcd, 1)
	m.isolate(func() {
		if etcd, err := embed.StartEtcd(ec); err != nil {
			m.fail(err)
		} else {
			started <- etcd
		}
	})
	select {
	case m.etcd = <-started:
		m.gate.Attach(m.etcd.Server)
		m.compactor = &compactor{server: m.etcd.Server}
		m.withdrawMetrics = publishMetrics(m.etcd.Server)
		if m.peers != nil {
			m.peers.serve(m.etcd)
		}
		// The socket asks for no certificate, whatever the directory's mode.
		return os.Chmod(m.socket, fileutil.PrivateFileMode)
	case <-m.failed.Done():
		return context.Cause(m.failed)
	case <-ctx.Done():
		// A start cannot be interrupted, and may be waiting for a frozen peer.
		m.await(abandonTimeout, func() {
			select {
			case late := <-started:
				stop(late)
			case <-m.failed.Done():
			}
		})
		return ctx.Err()
	}
}

// A stopHook ends the goroutine in which etcd would have ended the process.
type stopHook struct{ member *Member }

func (h stopHook) OnWrite(entry *zapcore.CheckedEntry, _ []zapcore.Field) {
	h.member.fail(fmt.Errorf("%w: %s", ErrFailed, entry.Message))
	runtime.Goexit()
}

// isolate starts f where stopHook or a panic can end it. f may also wait forever
// for another goroutine that stopHook has ended.
func (m *Member) isolate(f func()) <-chan struct{} {
	done := make(chan struct{})
	contain.Go(func() {
		defer close(done)
		defer func() {
			if p := recover(); p != nil {
				m.fail(fmt.Errorf("%w: %v", ErrFailed, p))
			}
		}()
		f()
	})
	return done
}

// IDs are the member's cluster's, and its own.
func (m *Member) IDs() (cluster, member uint64) {
	return uint64(m.etcd.Server.Cluster().ID()), uint64(m.etcd.Server.MemberID())
}

// Votes reports whether the member is a voter, as far as it knows.
func (m *Member) Votes() bool {
	self := m.etcd.Server.Cluster().Member(m.etcd.Server.MemberID())
	return self != nil && !self.IsLearner
}

// Leader is the ID of the leader that the member is in touch with, or 0.
func (m *Member) Leader() uint64 { return uint64(m.etcd.Server.Leader()) }

// Retain makes the member compact the cluster's history to this age whenever it leads. Unless
// the age is positive it compacts nothing, which is how it starts.
func (m *Member) Retain(age time.Duration) { m.compactor.retain(age) }

// HandOver makes another voter the leader in this member's place.
func (m *Member) HandOver(ctx context.Context, to uint64) error {
	return m.etcd.Server.MoveLeader(ctx, uint64(m.etcd.Server.MemberID()), to)
}

// Fault says why the member is no longer running, or is nil.
func (m *Member) Fault() error {
	select {
	case <-m.etcd.Server.StoppingNotify():
		return cmp.Or(context.Cause(m.failed), errStopped)
	default:
		return context.Cause(m.failed)
	}
}

// Close stops the member. One that has failed may never stop, and is left.
func (m *Member) Close() {
	m.stopping.Store(true)
	if m.etcd != nil {
		m.withdrawMetrics()
		m.Retain(0)
		m.await(stopTimeout, func() { stop(m.etcd) })
	}
	if m.peers != nil {
		m.peers.close()
	}
	if m.tempDir != "" {
		_ = os.RemoveAll(m.tempDir)
	}
}

// await runs f in isolation, and leaves it running after timeout.
func (m *Member) await(timeout time.Duration, f func()) {
	select {
	case <-m.isolate(f):
	case <-time.After(timeout):
	}
}

func stop(etcd *embed.Etcd) {
	select {
	case <-etcd.Server.ReadyNotify():
	default:
		// Close would wait for the client listeners, which wait for a quorum.
		etcd.Server.HardStop()
	}
	etcd.Close()
}
