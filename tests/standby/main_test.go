package standby

import (
	"testing"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestMain(m *testing.M) { rig.RunInTurn(m, 8) }
