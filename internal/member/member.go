// Package member runs an etcd member inside this process.
package member

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// maxSocketPath fits every platform's sockaddr_un.
	maxSocketPath = 100
	stopTimeout   = 10 * time.Second
)

// Config describes a member.
type Config struct {
	Name string
	// ClientURL and PeerURL are listened on and advertised. Either may be empty.
	ClientURL, PeerURL string
}

// A Member is a running etcd server.
type Member struct {
	etcd   *embed.Etcd
	socket string
	// tempDir holds the socket, if the data directory's path is too long for it.
	tempDir string

	// failed ends when etcd meets an error at which it would exit.
	failed context.Context
	fail   context.CancelCauseFunc
}

// Start returns once the member listens, which may be before it has a quorum.
func Start(dir *Dir, cfg Config, log *zap.Logger) (*Member, error) {
	m := &Member{socket: filepath.Join(dir.path, "client.sock")}
	m.failed, m.fail = context.WithCancelCause(context.Background())
	if len(m.socket) > maxSocketPath {
		var err error
		if m.tempDir, err = os.MkdirTemp("", "caddy-etcd-"); err != nil {
			return nil, err
		}
		m.socket = filepath.Join(m.tempDir, "client.sock")
	}
	ec, err := m.configure(dir, cfg, log)
	if err == nil {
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
		case <-m.failed.Done():
			err = context.Cause(m.failed)
		}
	}
	if err != nil {
		m.Close()
		return nil, fmt.Errorf("starting the member in %s: %w", dir.path, err)
	}
	return m, nil
}

func (m *Member) configure(dir *Dir, cfg Config, log *zap.Logger) (*embed.Config, error) {
	ec := embed.NewConfig()
	ec.Name, ec.Dir = cfg.Name, dir.path
	ec.ZapLoggerBuilder = embed.NewZapLoggerBuilder(log.WithOptions(
		zap.IncreaseLevel(zap.WarnLevel), zap.WithFatalHook(stopHook{m}), zap.WithPanicHook(stopHook{m}),
	))

	ec.ListenClientUrls = []url.URL{{Scheme: "unix", Path: m.socket}}
	ec.AdvertiseClientUrls = ec.ListenClientUrls
	if cfg.ClientURL != "" {
		u, err := url.Parse(cfg.ClientURL)
		if err != nil {
			return nil, err
		}
		ec.ListenClientUrls, ec.AdvertiseClientUrls = append(ec.ListenClientUrls, *u), []url.URL{*u}
	}
	ec.ListenPeerUrls = nil
	if cfg.PeerURL != "" {
		u, err := url.Parse(cfg.PeerURL)
		if err != nil {
			return nil, err
		}
		ec.ListenPeerUrls, ec.AdvertisePeerUrls = []url.URL{*u}, []url.URL{*u}
	}
	ec.InitialCluster = ec.InitialClusterFromName(ec.Name)
	return ec, nil
}

// A stopHook ends the goroutine in which etcd would have ended the process.
type stopHook struct{ member *Member }

func (h stopHook) OnWrite(entry *zapcore.CheckedEntry, _ []zapcore.Field) {
	h.member.fail(fmt.Errorf("the member has failed: %s", entry.Message))
	runtime.Goexit()
}

// isolate starts f where stopHook or a panic can end it. f may also wait forever
// for another goroutine that stopHook has ended.
func (m *Member) isolate(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer func() {
			if p := recover(); p != nil {
				m.fail(fmt.Errorf("the member has failed: %v", p))
			}
		}()
		f()
	}()
	return done
}

// Endpoint is a socket that only this user can reach.
func (m *Member) Endpoint() upstream.Endpoint {
	return upstream.Endpoint{Network: "unix", Address: m.socket}
}

// Close stops the member. One that has failed may never stop, and is left.
func (m *Member) Close() {
	if m.etcd != nil {
		select {
		case <-m.isolate(m.etcd.Close):
		case <-time.After(stopTimeout):
		}
	}
	if m.tempDir != "" {
		_ = os.RemoveAll(m.tempDir)
	}
}
