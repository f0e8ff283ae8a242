package member

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
)

// fixedSettings are those that etcd reads only at its start, by the names that users know.
// auth_token is one too, and has rules of its own.
type fixedSettings map[string]any

func (c Config) fixedSettings(defaultQuota int64) fixedSettings {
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
		"quota":                     cmp.Or(c.Quota, defaultQuota),
	}
}

// CheckReload refuses a config that the running member cannot follow. To restart the member
// instead would take the quorum away whenever all nodes are reloaded together.
//
// The exception is a change of the whole cluster's tokens. A member that went first would be
// refused by the others, so each is given the new auth_token to take up when they have changed.
func (m *Member) CheckReload(wanted Config) error {
	var changed []string
	settings := wanted.fixedSettings(m.defaultQuota)
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if settings[name] != m.settings[name] {
			changed = append(changed, name)
		}
	}
	signer, err := wanted.AuthToken.Load()
	if err != nil {
		return err
	}
	newTokens := !m.gate.Signs(signer)
	withCluster := newTokens && m.gate.HasPeersToFollow()
	newOptions := wanted.AuthToken.String() != m.config.AuthToken.String()
	if (newTokens || newOptions) && !withCluster {
		changed = append(changed, "auth_token")
	}
	if len(changed) > 0 {
		return fmt.Errorf("a reload cannot change a running member, and this one changes %s; "+
			"restart Caddy with this config, on one voter at a time", strings.Join(changed, ", "))
	}
	if withCluster {
		m.log.Info("the member takes up its new auth_token when it restarts, or when the other voters have")
	}
	return nil
}

// Outdated reports whether the member was started with other addresses, files or limits. A
// reload that came just before its start was not refused.
func (m *Member) Outdated(wanted Config) bool {
	wanted.Compaction, wanted.AuthToken = m.config.Compaction, m.config.AuthToken
	wanted.Quota = cmp.Or(wanted.Quota, m.defaultQuota)
	return wanted != m.config
}
