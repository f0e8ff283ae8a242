package watchproxy

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreTopFunction(contain.Spare)) }
