package caddymodule

import (
	"cmp"
	"errors"
	"path/filepath"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/member"
)

// Embedded is an etcd member inside Caddy. A reload never restarts it, so a
// change to anything but its data directory waits for Caddy's next start.
type Embedded struct {
	// DataDir holds its data. Default: under Caddy's data directory.
	DataDir string `json:"data_dir,omitempty"`
	// ClientURL lets clients reach it without the proxy. Default: none.
	ClientURL string `json:"client_url,omitempty"`
	// PeerURL lets other members join it. Default: none.
	PeerURL string `json:"peer_url,omitempty"`
}

// provision returns the data directory, in the one spelling by which it is pooled.
func (e *Embedded) provision(home string) (string, error) {
	err := errors.Join(expand("data_dir", &e.DataDir), expandURL("client_url", &e.ClientURL), expandURL("peer_url", &e.PeerURL))
	if err != nil {
		return "", err
	}
	return filepath.Abs(cmp.Or(e.DataDir, filepath.Join(home, "data")))
}

func (e *Embedded) config(name string) member.Config {
	return member.Config{Name: name, ClientURL: e.ClientURL, PeerURL: e.PeerURL}
}

// members holds a *hostedMember by data directory alone, as a second open of
// the same data cannot succeed whatever else has changed.
var members = caddy.NewUsagePool()

type hostedMember struct {
	*member.Member
	dir    *member.Dir
	config member.Config
	log    *movableLog
}

func hostMember(dataDir string, cfg member.Config, log *zap.Logger) (*hostedMember, error) {
	value, _, err := members.LoadOrNew(dataDir, func() (caddy.Destructor, error) {
		dir, err := member.OpenDir(dataDir)
		if err != nil {
			return nil, err
		}
		h := &hostedMember{dir: dir, config: cfg, log: newMovableLog(log)}
		if h.Member, err = member.Start(dir, cfg, h.log.Named("member")); err != nil {
			return nil, errors.Join(err, dir.Close())
		}
		return h, nil
	})
	if err != nil {
		return nil, err
	}
	h := value.(*hostedMember)
	if h.config != cfg {
		log.Warn("a reload does not restart the embedded member; its new settings take effect when Caddy next starts")
	}
	return h, nil
}

func (h *hostedMember) Destruct() error {
	h.Close()
	return h.dir.Close()
}
