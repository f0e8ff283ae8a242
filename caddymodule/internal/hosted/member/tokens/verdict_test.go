package tokens

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhoYieldsWhenMembersDiffer(t *testing.T) {
	type voter struct {
		rank Rank
		// key is empty for simple tokens.
		key     string
		refused bool
	}
	for name, voters := range map[string][]voter{
		"nobody, when all agree":        {{Standby, "", false}, {Standby, "", false}, {external, "", false}},
		"the odd standby, with JWTs":    {{Standby, "a", true}, {Standby, "", false}, {Standby, "", false}},
		"the odd standby, without":      {{Standby, "", true}, {Standby, "a", false}, {Standby, "a", false}},
		"standbys, to one external":     {{Standby, "a", true}, {Standby, "a", true}, {external, "", false}},
		"a standby, to the embedded":    {{Standby, "a", true}, {Embedded, "", false}},
		"the embedded, to an external":  {{Embedded, "a", true}, {external, "b", false}},
		"simple tokens, in a tie":       {{Standby, "", true}, {Standby, "a", false}},
		"the higher ID, in a JWT tie":   {{Standby, "a", false}, {Standby, "b", true}},
		"not JWTs, if externals differ": {{external, "", false}, {external, "a", false}, {Standby, "a", false}, {Standby, "", true}},
	} {
		for i, self := range voters {
			if self.rank == external {
				continue
			}
			var answers []answer
			for id, other := range voters {
				answers = append(answers, answer{id: uint64(id + 1), rank: other.rank, same: other.key == self.key, simple: other.key == ""})
			}
			var signer Signer
			if self.key != "" {
				var err error
				signer, err = Options("jwt,sign-method=HS256,priv-key=" + writeFile(t, []byte(self.key))).Load()
				require.NoError(t, err)
			}
			if err := judge(signer, answers); self.refused {
				require.ErrorContains(t, err, "auth_token", "%s: voter %d", name, i)
			} else {
				require.NoError(t, err, "%s: voter %d", name, i)
			}
		}
	}
}
