package member

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAMemberWithoutAQuorumLetsGoOfItsData(t *testing.T) {
	for name, abandoned := range map[string]bool{"when it is closed": false, "when its start is abandoned": true} {
		t.Run(name, func(t *testing.T) {
			dir, err := OpenDir(t.TempDir())
			require.NoError(t, err)
			defer dir.Close()
			cfg := Config{Name: "a", PeerURL: "http://" + rig.Addr(t)}
			ctx, abandon := context.WithCancel(t.Context())
			defer abandon()
			if abandoned {
				abandon()
			}

			m, err := Start(ctx, dir, cfg, Bootstrap{Members: fmt.Sprintf("a=%s,b=http://%s", cfg.PeerURL, rig.Addr(t))}, zap.NewNop())
			if err == nil {
				m.Close()
			} else {
				require.ErrorIs(t, err, ctx.Err())
			}
			rig.Eventually(t, "the database to be closed", func() bool { return dir.HasData() && !dir.databaseIsOpen() })
		})
	}
}
