package member

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
)

// fixedSettings are those that etcd reads only at its start, by the names that users know.
// auth_token is one too, and is compared apart because its key must be loaded.
type fixedSettings map[string]any

func (c Config) fixedSettings() fixedSettings {
	// etcd reads a certificate and its key at each handshake, but the authorities only once.
	// CheckFiles reports a file that cannot be read.
	clientCA, _ := os.ReadFile(c.ClientTLS.CA)
	peerCA, _ := os.ReadFile(c.PeerTLS.CA)
	return fixedSettings{
		"name":                      c.Name,
		"client_url":                c.ClientURL,
		"peer_url":                  c.PeerURL,
		"client_tls":                c.ClientTLS,
		"peer_tls":                  c.PeerTLS,
		"the ca file of client_tls": string(clientCA),
		"the ca file of peer_tls":   string(peerCA),
		"quota":                     c.Quota,
	}
}

// CheckReload refuses a config that the running member cannot follow. To restart the member
// instead would take the quorum away whenever all nodes are reloaded together.
func (m *Member) CheckReload(wanted Config) error {
	var changed []string
	wanted = m.withDefaults(wanted)
	settings := wanted.fixedSettings()
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if settings[name] != m.settings[name] {
			changed = append(changed, name)
		}
	}
	signer, err := wanted.AuthToken.Load()
	if err != nil {
		return err
	}
	if !m.gate.Signs(signer) || wanted.AuthToken != m.config.AuthToken {
		changed = append(changed, "auth_token")
	}
	if len(changed) > 0 {
		return fmt.Errorf("a reload cannot change a running member, and this one changes %s; "+
			"restart Caddy with this config, on one voter at a time", strings.Join(changed, ", "))
	}
	return nil
}

// Outdated reports whether the member was started with other addresses, files, limits or tokens.
// A reload that came just before its start was not refused.
func (m *Member) Outdated(wanted Config) bool {
	wanted.Compaction = m.config.Compaction
	return m.withDefaults(wanted) != m.config
}

// withDefaults spells out what c leaves unset, so that configs that mean the same are equal.
func (m *Member) withDefaults(c Config) Config {
	c.Quota = cmp.Or(c.Quota, m.defaultQuota)
	c.AuthToken = cmp.Or(c.AuthToken, tokens.Simple)
	return c
}
